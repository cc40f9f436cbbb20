// Builds a trace from the ops that eager runs, resolving aliasing and mutation as it goes.
#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "capture/result_shapes.h"
#include "capture/trace.h"

namespace kiln::capture {

// A tensor as eager had it.
struct Sighting {
  int64_t storage;  // an address, which must not be reused while the recorder lives
  int reading;      // differs between two ways to read the same bytes: by dtype, or conjugated
  DType dtype;
  Device device;
  Geometry geometry;
  int64_t misalignment = 0;  // in elements, where kernels depend on it
};

struct Operation {
  Call call;
  std::vector<Sighting> operands;
  std::vector<std::optional<Sighting>> results;
  // The call gives one more result for each of these, which is then written over it.
  std::vector<Sighting> targets;
  bool shares_memory = false;
  bool may_lower = true;
  // An effect that may go if nothing uses its results.
  bool is_optional = false;
  // The sizes of its results may depend on anything.
  bool checks_sizes = false;
  bool has_sizes_from_data = false;
  bool is_pointwise = false;
  SizeOracle oracle;
  // The one number that it gave, and then the symbol for that, if there is one.
  std::optional<Argument> outcome;
};

class Recorder {
 public:
  const std::shared_ptr<Trace>& trace() const { return trace_; }

  Symbols& symbols() const { return trace_->symbols; }
  // From now on operands may be symbolic, and the numbers and sizes that come from data may be.
  void follow_symbols(bool numbers, bool sizes) {
    is_following_ = true;
    follows_numbers_ = numbers;
    follows_sizes_ = sizes;
  }

  // Of the operations that follow.
  void set_place(int place) { place_ = place; }
  // Notes a tensor's storage, whose provenance is unknown if it is new.
  void meet(const Sighting& tensor) { read(tensor); }
  // Whether the tensor is a window on a storage that has been met.
  bool covers(const Sighting& tensor) { return find(tensor) != nullptr; }
  void add_input(const Sighting& tensor, bool is_stable);
  void add_outsider(const Sighting& tensor, Provenance provenance, int number);
  // Returns whether later calls must check something about it. Like the next, it gives the
  // operation's results the expressions for their geometry.
  bool add(Operation& operation);
  void add_view(Operation& operation);

  // Adds to the gradient that has this number.
  void add_gradient(int number, const Sighting& part);
  // Each ends a phase, and throws if something in it cannot be replayed. The backward's results are
  // the gradients, whose numbers it returns.
  void finish_forward(const std::vector<Sighting>& results, std::vector<Argument> numbers);
  std::vector<int> finish_backward();

  // The first input on the tensor's storage, if there is one.
  std::optional<int> input_under(const Sighting& tensor);
  // The inputs that the tensors were computed from, by the first on each storage. kNone stands for
  // any storage of unknown provenance.
  std::set<int> inputs_behind(const std::vector<Sighting>& tensors);
  // How many storages of unknown provenance it has met.
  int untraced_count() const { return untraced_count_; }

 private:
  // One reading of a storage. Few have more than one.
  struct Record {
    int reading;
    int version;
    int64_t shift = 0;  // of offsets, so that a trace holds wherever an input starts
  };

  int new_storage(const Sighting& tensor, Provenance provenance, int number, int step, bool varies);
  Record& remember(const Sighting& tensor, int version);
  Record* find(const Sighting& tensor);
  Window read(const Sighting& tensor);
  // Returns whether the results' sizes follow from the arguments.
  bool give_shapes(Operation& operation);
  void follow_blocks(std::string_view op);
  void give_symbol(Argument& number);
  void overwrite(const Sighting& target, const Window& source);
  void mark_live(std::vector<int> versions);
  void finish(Phase phase);

  std::shared_ptr<Trace> trace_ = std::make_shared<Trace>();
  std::unordered_map<int64_t, std::vector<Record>> records_;
  std::map<int, int> written_inputs_;  // their last versions, by storage
  std::map<int, Window> gradients_;
  std::vector<int64_t> written_;
  std::vector<int> needed_steps_;
  // For each block that is under way, how many versions there were as it began: see aten/blocks.h.
  std::vector<size_t> versions_before_blocks_;
  bool is_following_ = false;
  bool follows_numbers_ = false;
  bool follows_sizes_ = false;
  int untraced_count_ = 0;
  int place_ = kNone;
};

}  // namespace kiln::capture
