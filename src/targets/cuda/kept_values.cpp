#include "targets/cuda/kept_values.h"

#include <algorithm>

#include "base/min_cut.h"

namespace kiln::cuda {
namespace {

using loop::Code;
using loop::Instruction;
using loop::kNone;

// Loads stay packed as they came, and bfloat16 is packed again.
int bytes_in_registers(const Instruction& own) {
  const bool is_packed = own.code == Code::kLoad || own.dtype == DType::kBF16;
  return is_packed ? bytes_of(own.dtype) : std::max(bytes_of(own.dtype), 4);
}

}  // namespace

KeptValues choose_kept_values(const loop::Kernel& kernel, const loop::Sweeps& sweeps) {
  const int count = static_cast<int>(kernel.body.size());
  std::vector<int> first(count, kNone);
  std::vector<int> last(count, kNone);
  for (int sweep = 0; sweep < sweeps.count(); ++sweep) {
    for (const int id : sweeps.needed(sweeps.goals(sweep), [](int) { return false; })) {
      if (first[id] == kNone) first[id] = sweep;
      last[id] = sweep;
    }
  }
  const auto is_repeated = [&](int id) {
    return sweeps.is_per_element(id) && first[id] < last[id];
  };
  // Instruction k is the edge from vertex 2k to vertex 2k + 1.
  const int source = 2 * count;
  const int sink = source + 1;
  FlowNetwork network(sink + 1);
  for (int id = 0; id < count; ++id) {
    const Instruction& own = kernel.body[id];
    if (is_repeated(id)) {
      network.connect(2 * id, 2 * id + 1,
                      own.is_check() ? FlowNetwork::kUncuttable : bytes_in_registers(own));
      if (own.code == Code::kLoad) network.connect(source, 2 * id, FlowNetwork::kUncuttable);
    }
    for (const int used : loop::dependencies(own)) {
      if (!is_repeated(used) || last[id] <= first[used]) continue;
      network.connect(2 * used + 1, first[id] == first[used] ? 2 * id : sink,
                      FlowNetwork::kUncuttable);
    }
  }
  const std::vector<bool> is_later = network.cut(source, sink);
  KeptValues kept;
  for (size_t id = 0; id < kernel.body.size(); ++id) {
    if (is_later[2 * id] || !is_later[2 * id + 1]) continue;
    kept.ids.push_back(static_cast<int>(id));
    kept.bytes += bytes_in_registers(kernel.body[id]);
  }
  return kept;
}

}  // namespace kiln::cuda
