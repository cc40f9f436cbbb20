#include <algorithm>
#include <numeric>

#include "aten/lowering.h"

namespace kiln::aten {
namespace {

using Kind = Argument::Kind;

int category(DType dtype) { return is_float(dtype) ? 2 : (is_integer(dtype) ? 1 : 0); }

DType promote(DType a, DType b) {
  const auto rank = [](DType dtype) { return std::pair(category(dtype), bits_in(dtype)); };
  if (a == b || rank(a) != rank(b)) return rank(a) > rank(b) ? a : b;
  // Of two types with one width, neither holds the other.
  return is_float(a) ? DType::kF32 : dtype_of(Encoding::kSigned, 2 * bits_in(a));
}

int64_t fixed(Expr e) {
  if (!e.constant()) throw Unsupported{cat("an argument must be a constant, but is ", e)};
  return e->value;
}

int from_front(int64_t dim, int rank) {
  return static_cast<int>(dim < 0 ? dim + std::max(rank, 1) : dim);
}

}  // namespace

const Argument& Args::at(size_t i) const {
  static const Argument none;
  return i < call_.arguments.size() ? call_.arguments[i] : none;
}

const TensorType& Args::result(std::optional<size_t> k) const {
  for (size_t position = k.value_or(0); position < results_.size(); ++position) {
    if (const auto& type = results_[position]) return *type;
  }
  throw Unsupported{"it has no results"};
}

// An op on another device may take a 0-d tensor of the host's, which reaches the kernel by value.
Term Args::from_host(int handle) const {
  const Term x = importer_.value(handle);
  if (!x->device.is_host() || x->rank() != 0)
    throw Unsupported{"its operands are on different devices"};
  ir::Graph& graph = importer_.graph();
  if (x->prim == ir::Prim::kConstant) return ir::constant(graph, x->dtype, device(), x->scalar);
  const Expr bits = context().new_size(-sym::kInfinity, sym::kInfinity, 0);
  importer_.read_number(handle, bits);
  return number_value({.kind = is_float(x->dtype) ? Kind::kFloat : Kind::kInt, .expr = bits},
                      x->dtype);
}

Term Args::tensor(const Argument& argument) const {
  if (argument.kind == Kind::kNone) return {};
  if (argument.kind != Kind::kTensor) throw Unsupported{"a number stands for a tensor"};
  const Term x = importer_.value(argument.number);
  return x->device == device() ? x : from_host(argument.number);
}

std::vector<Term> Args::tensors(size_t i) const {
  std::vector<Term> result;
  for (const Argument& item : at(i).items) result.push_back(tensor(item));
  return result;
}

Term Args::number_value(const Argument& argument, DType dtype) const {
  if (!argument.expr) throw Unsupported{"an argument is not a real number"};
  if (argument.kind != Kind::kFloat) return index_value(dtype, argument.expr);
  if (const auto bits = argument.expr.constant())
    return constant(dtype, std::bit_cast<double>(*bits));
  return ir::cast(ir::apply(Op::kFromBits, {index_value(DType::kI64, argument.expr)}), dtype);
}

Term Args::value(size_t i, DType dtype) const {
  return is_tensor(i) ? ir::cast(tensor(i), dtype) : number_value(at(i), dtype);
}

DType Args::common_type(std::initializer_list<size_t> positions) const {
  // A lower tier matters only if it is of a higher category.
  std::array<std::optional<DType>, 3> tiers;
  for (const size_t i : positions) {
    DType dtype = at(i).kind == Kind::kFloat ? settings().default_float : DType::kI64;
    if (at(i).kind == Kind::kBool) dtype = DType::kBool;
    int tier = 2;
    if (is_tensor(i)) {
      const Term x = importer_.value(at(i).number);
      dtype = x->dtype;
      tier = x->rank() == 0 ? 1 : 0;
    }
    tiers[tier] = promote(tiers[tier].value_or(dtype), dtype);
  }
  std::optional<DType> common;
  for (const auto& dtype : tiers) {
    if (dtype && (!common || category(*dtype) > category(*common))) common = dtype;
  }
  return common.value_or(DType::kBool);
}

Expr Args::size(const Argument& argument) {
  if (argument.kind != Kind::kInt && argument.kind != Kind::kBool)
    throw Unsupported{"an argument is not an integer"};
  return argument.expr;
}

Exprs Args::sizes(size_t i, size_t count) const {
  Exprs result;
  if (at(i).expr) result.push_back(size(i));
  for (const Argument& item : at(i).items) result.push_back(size(item));
  if (result.size() == 1 && count > 1) result.resize(count, result[0]);
  return result;
}

int64_t Args::integer(size_t i) const { return fixed(size(i)); }

std::vector<int64_t> Args::integers(size_t i, size_t count) const {
  std::vector<int64_t> result;
  for (const Expr e : sizes(i, count)) result.push_back(fixed(e));
  return result;
}

double Args::real(size_t i) const {
  if (at(i).kind == Kind::kFloat) return std::bit_cast<double>(fixed(at(i).expr));
  return static_cast<double>(integer(i));
}

bool Args::equals(size_t i, double number) const {
  return at(i).expr && at(i).expr.constant() && real(i) == number;
}

int Args::dim(size_t i, int rank) const { return from_front(integer(i), rank); }

std::vector<int> Args::dims(size_t i, int rank) const {
  std::vector<int> result;
  for (const int64_t dim : integers(i)) result.push_back(from_front(dim, rank));
  if (result.empty() || rank == 0) {
    result.resize(rank);
    std::iota(result.begin(), result.end(), 0);
  }
  return result;
}

Term Args::constant(DType dtype, double number, Shape shape) const {
  return ir::constant(importer_.graph(), dtype, device(), ir::Scalar::of_real(dtype, number),
                      std::move(shape));
}

Term Args::index_value(DType dtype, Expr e, Shape shape) const {
  return ir::index_value(importer_.graph(), dtype, device(), e, std::move(shape));
}

ir::Node Args::heavy(Heavy kind, const std::vector<ir::OperandRole>& roles, Exprs parameters,
                     bool allows_tf32) const {
  ir::Node node{.prim = ir::Prim::kHeavy,
                .device = device(),
                .heavy = kind,
                .parameters = std::move(parameters),
                .allows_tf32 = allows_tf32};
  for (const ir::OperandRole own : roles) {
    const size_t i = own.position;
    if (!has(i)) continue;
    node.operands.push_back(is_tensor(i) ? tensor(i) : value(i, DType::kF64));
    node.roles.push_back(own);
  }
  return node;
}

}  // namespace kiln::aten
