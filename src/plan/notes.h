// What reports and errors say of a program's steps. Running it needs none of this.
#pragma once

#include <map>

#include "loop/fusion.h"
#include "runtime/program.h"

namespace kiln::plan {

// Amounts are estimates, at the example's sizes.
struct StepNote {
  std::vector<int> sites;
  int64_t bytes = 0;
  int64_t operations = 0;
};

struct Notes {
  std::vector<StepNote> steps;                 // but for the last
  std::map<std::string, std::string> sources;  // by kernel name
};

// The calls whose work these steps do, in their order.
std::vector<ir::Origin> origins_of(const loop::Schedule& schedule, size_t first, size_t count);
// The first few of their ops, as part of an identifier: `_addmm_gelu`.
std::string name_after(const std::vector<ir::Origin>& origins);

StepNote take_note(const loop::Schedule& schedule, size_t first, size_t count,
                   const std::vector<ir::Origin>& origins);

// By step, the bytes of the buffers that are alive, without the arguments.
std::vector<int64_t> live_bytes(const Program& program);

std::string print(const Notes& notes);
Notes parse_notes(std::string_view text);

}  // namespace kiln::plan
