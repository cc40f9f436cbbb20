#include "runtime/program.h"

namespace kiln {
namespace {

std::string storage_text(const Buffer& buffer) {
  switch (buffer.storage) {
    case Buffer::Storage::kArgument:
      return buffer.is_written ? "written argument" : "argument";
    case Buffer::Storage::kResult:
      return "result";
    case Buffer::Storage::kTensor:
      return "tensor";
    default:
      return cat("slot ", buffer.slot);
  }
}

std::string buffers_text(std::string_view label, const std::vector<int>& buffers) {
  if (buffers.empty()) return "";
  return cat(label, join(buffers, ", ", [](int b) { return b == kNoBuffer ? "_" : cat('b', b); }));
}

}  // namespace

std::string print(const Program& program) {
  std::string text;
  for (size_t k = 0; k < program.buffers.size(); ++k) {
    const Buffer& buffer = program.buffers[k];
    text += cat('b', k, " = ", buffer.dtype, '[', join(buffer.sizes), "][", join(buffer.strides),
                "] ", buffer.device, ' ', storage_text(buffer), '\n');
  }
  for (const Step& step : program.steps) {
    const auto* launch = std::get_if<Launch>(&step.action);
    text += launch != nullptr ? cat("launch ", launch->name, " work ", launch->work)
                              : cat("call ", std::get<Call>(step.action));
    text += cat(buffers_text(" on ", step.operands), buffers_text(" gives ", step.results),
                buffers_text(" releases ", step.releases), '\n');
  }
  return text;
}

}  // namespace kiln
