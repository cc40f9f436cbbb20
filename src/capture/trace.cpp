#include "capture/trace.h"

namespace kiln::capture {
namespace {

std::string print(const std::vector<Window>& windows) {
  return join(windows, ", ", [](const Window& w) { return cat('v', w.version, w.geometry); });
}

}  // namespace

std::string print(const Trace& trace, size_t phases) {
  std::string text;
  int step = 0;
  int version = 0;
  int symbol = 0;
  int condition = 0;
  text += cat("given ", join(trace.symbols.given()), '\n');
  for (const Phase& phase : std::span(trace.phases).first(phases)) {
    for (; symbol < phase.symbols_end; ++symbol) {
      const Symbol& own = trace.symbols.all()[symbol];
      if (own.left)
        text +=
            cat('s', symbol, ' ', static_cast<int>(own.op), ' ', own.left, ' ', own.right, '\n');
    }
    for (; condition < phase.conditions_end; ++condition)
      text += cat(trace.symbols.conditions()[condition], '\n');
    for (; version < phase.versions_end; ++version) {
      const Storage& storage = trace.storage_of(version);
      text += cat('v', version, " of ", static_cast<int>(storage.provenance), '.', storage.number,
                  ' ', storage.dtype, ' ', storage.device, trace.versions[version].layout, '\n');
    }
    for (; step < phase.steps_end; ++step) {
      const Step& own = trace.steps[step];
      text += cat(join(own.results), " = ", own.call, " on ", print(own.operands));
      if (own.number) text += cat(" binds ", own.number);
      text += own.outcome ? cat(" gave ", *own.outcome, '\n') : "\n";
    }
    text += cat("results ", print(phase.results), " writes ", print(phase.writes),
                Call{.arguments = phase.numbers}, '\n');
  }
  for (const Input& input : trace.inputs) text += cat("input ", print({input.window}), '\n');
  return text;
}

}  // namespace kiln::capture
