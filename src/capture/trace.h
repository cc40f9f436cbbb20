// One eager call as a list of steps on immutable values.
//
// Views leave no trace. An operand is a window on a version of a storage, and a write makes a new
// version.
#pragma once

#include <memory>

#include "base/dtype.h"
#include "capture/geometry.h"
#include "runtime/call.h"

namespace kiln::capture {

enum class Provenance : uint8_t {
  kStep,
  kInput,    // an argument, or part of the state
  kLiteral,  // made from Python's numbers
  kTangent,  // the gradient of a result
  kUnknown,
  kNumber,  // no storage: one of those that the domain gives
};

struct Storage {
  Provenance provenance;
  int number;  // among those of its provenance; for an input, that of the first on it
  DType dtype;
  Device device;
  int first_version;
};

struct Version {
  int storage;
  Geometry layout;  // an input's is settled at import
  int step = kNone;
  bool varies = true;  // from call to call
};

struct Window {
  int version = kNone;
  Geometry geometry;
};

struct Input {
  Window window;
  bool is_stable;
};

struct Step {
  // Without a name, it writes operand 1 over operand 0, and its result is that storage's next
  // version.
  Call call;
  std::vector<Window> operands;  // which the call's tensor arguments number
  std::vector<int> results;      // versions, or kNone
  bool shares_memory = false;
  bool may_lower = true;
  bool is_live = false;
  // The bits of the one number that it gave, which it must give again.
  std::optional<int64_t> outcome;
  Expr number;        // or else the symbol that stands for that number
  int place = kNone;  // see aten::Site
};

// The forward call, or the backward pass that followed it.
struct Phase {
  int steps_end = 0;
  int versions_end = 0;
  int symbols_end = 0;
  int conditions_end = 0;
  std::vector<Window> results;
  std::vector<Argument> numbers;  // further results
  std::vector<Window> writes;     // the last version of each input storage that changed
};

struct Trace {
  Symbols symbols;
  std::vector<Storage> storages;
  std::vector<Version> versions;
  std::vector<Input> inputs;
  std::vector<Step> steps;
  std::vector<Phase> phases;

  const Storage& storage_of(int version) const { return storages[versions[version].storage]; }
};

// Equal for two traces exactly if their first `phases` phases do the same, given equal constants.
std::string print(const Trace& trace, size_t phases);

}  // namespace kiln::capture
