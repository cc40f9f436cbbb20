// What a lowering is, and what it sees. A file of lowerings needs only this header.
#pragma once

#include <map>

#include "aten/importer.h"

namespace kiln::aten {

using ir::Heavy;
using ir::Op;
using ir::Reducer;
using ir::Role;
using ir::Term;
using ir::Unsupported;

// One call's arguments, by their position in the op's schema, and the types of its results.
// An accessor that meets something it cannot give throws Unsupported, and the op falls back.
class Args {
 public:
  Args(Importer& importer, const Call& call, const ResultTypes& results)
      : importer_(importer), call_(call), results_(results) {}

  // A position past the last argument counts as None.
  bool has(size_t i) const { return at(i).kind != Argument::Kind::kNone; }
  bool is_tensor(size_t i) const { return at(i).kind == Argument::Kind::kTensor; }
  const Argument& at(size_t i) const;

  // On the result's device. Null for None.
  Term tensor(size_t i) const { return tensor(at(i)); }
  std::vector<Term> tensors(size_t i) const;
  // A tensor or a number, converted to `dtype`.
  Term value(size_t i, DType dtype) const;
  // An operand of a pointwise op: converted to the result's type, then widened for arithmetic.
  Term operand(size_t i) const { return ir::widen(value(i, dtype())); }
  // A parameter such as `alpha`: converted straight to the type that arithmetic is done in.
  Term parameter(size_t i) const { return value(i, math_type(dtype())); }
  // The type that eager promotes these operands to.
  DType common_type(std::initializer_list<size_t> positions) const;

  Expr size(size_t i) const { return size(at(i)); }
  // With `count`, a list of one stands for that many.
  Exprs sizes(size_t i, size_t count = 0) const;
  int64_t integer(size_t i) const;
  std::vector<int64_t> integers(size_t i, size_t count = 0) const;
  double real(size_t i) const;
  bool flag(size_t i) const { return has(i) && integer(i) != 0; }
  // Whether the argument is this number, known while compiling.
  bool equals(size_t i, double number) const;
  const std::string& text(size_t i) const { return at(i).text; }
  // Counted from the front.
  int dim(size_t i, int rank) const;
  // All dimensions if the list is None or empty.
  std::vector<int> dims(size_t i, int rank) const;

  bool has_result(size_t k) const { return results_[k].has_value(); }
  size_t result_count() const { return results_.size(); }
  // Without a position, of the first result that is not None.
  const TensorType& result(std::optional<size_t> k = {}) const;
  DType dtype(std::optional<size_t> k = {}) const { return result(k).dtype; }
  const Shape& shape(std::optional<size_t> k = {}) const { return result(k).layout.sizes; }
  Device device() const { return result().device; }

  Term constant(DType dtype, double number, Shape shape = {}) const;
  // An integer expression, over dim_variables(shape), as a value.
  Term index_value(DType dtype, Expr e, Shape shape = {}) const;
  Expr number(int64_t value) const { return context().constant(value); }
  Exprs indices(const Shape& shape) const { return ir::dim_variables(context(), shape); }

  // Describes the call as a heavy op, whose operands are the arguments at these positions. Those
  // that are None are left out, and numbers become float64.
  ir::Node heavy(ir::Heavy kind, const std::vector<ir::OperandRole>& roles, Exprs parameters = {},
                 bool allows_tf32 = false) const;

  DeviceRules rules() const { return settings().rules_for(device()); }
  const Settings& settings() const { return importer_.settings(); }
  sym::Context& context() const { return importer_.graph().context(); }
  Importer& importer() const { return importer_; }
  const Call& call() const { return call_; }

 private:
  Term tensor(const Argument& argument) const;
  static Expr size(const Argument& argument);
  Term from_host(int handle) const;
  Term number_value(const Argument& argument, DType dtype) const;

  Importer& importer_;
  const Call& call_;
  const ResultTypes& results_;
};

// A value for each result. The importer casts it to the result's type, and adds or drops
// dimensions of size one.
struct Results : std::vector<Term> {
  using std::vector<Term>::vector;
  Results(Term only) : vector{only} {}  // NOLINT(google-explicit-constructor)
};

struct Lowering {
  std::function<Results(const Args&)> build;
  bool is_view = false;  // its results share the storage of argument 0
  // A heavy op has this in place of `build`: see Args::heavy.
  std::function<ir::Node(const Args&)> describe;
  // The results after the first only serve the backward op, and may be of any type and layout.
  bool has_side_results = false;
};

// `names` are separated by spaces, and leave out "aten." and ".default".
class Registry {
 public:
  void add(std::string_view names, const std::function<Results(const Args&)>& build);
  void add_view(std::string_view names, const std::function<Results(const Args&)>& build);
  void add_heavy(std::string_view names, const std::function<ir::Node(const Args&)>& describe,
                 bool has_side_results = false);
  // Ops that go to PyTorch, neither keep nor return an operand, and never wait for a device.
  // See Call for `live_results`.
  void add_library(std::string_view names, int live_results = Call::kAllResults);

  const Lowering* find(std::string_view name) const;
  // Sets what `call` may be trusted with, if it names a library op.
  void describe(Call& call) const;
  std::vector<std::string> names() const;

 private:
  void insert(std::string_view names, const Lowering& lowering);

  std::map<std::string, Lowering, std::less<>> lowerings_;
  std::map<std::string, int, std::less<>> libraries_;
};

const Registry& registry();

// X(family): src/aten/ops/<family>.cpp defines add_<family>.
#define KILN_OP_FAMILIES(X) \
  X(activations)            \
  X(adaptive_pooling)       \
  X(arithmetic)             \
  X(attention)              \
  X(bags)                   \
  X(convolution)            \
  X(factories)              \
  X(foreach)                \
  X(grid_sampling)          \
  X(indexing)               \
  X(logic)                  \
  X(losses)                 \
  X(math)                   \
  X(movement)               \
  X(normalization)          \
  X(padding)                \
  X(patches)                \
  X(pooling)                \
  X(products)               \
  X(random)                 \
  X(recurrence)             \
  X(reductions)             \
  X(resampling)             \
  X(sorting)                \
  X(views)

#define KILN_DECLARE_FAMILY(family) void add_##family(Registry& ops);
KILN_OP_FAMILIES(KILN_DECLARE_FAMILY)
#undef KILN_DECLARE_FAMILY

}  // namespace kiln::aten
