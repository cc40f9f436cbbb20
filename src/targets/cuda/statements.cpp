#include "targets/cuda/statements.h"

#include <algorithm>
#include <cmath>

#include "targets/cuda/index_width.h"
#include "targets/cuda/tuning.h"

namespace kiln::cuda {
namespace {

using loop::Code;
using loop::Instruction;
using loop::Kernel;
using loop::kNone;
using loop::value_type;

std::string both(const std::string& a, const std::string& b) {
  return a.empty() || b.empty() ? a + b : cat(a, " && ", b);
}

std::string when(const std::string& condition) {
  return condition.empty() ? "" : cat("if (", condition, ") ");
}
std::string when(const Guard& guard) { return when(both(guard.row, guard.element)); }

std::string math_name(ir::Op op, DType dtype) {
  return op == ir::Op::kErf && dtype == DType::kF32 ? "erf_f32" : loop::c_math_name(op, dtype);
}

std::string combine(const Instruction& reduction, const std::string& a, const std::string& b) {
  return loop::scalar_op(traits(reduction.reducer).combine, reduction.dtype, reduction.dtype,
                         std::array{a, b}, loop::c_math_name);
}

// Whether a float32 value only chooses among numbers of this 16-bit type, as a ReLU does.
bool is_exactly(const Kernel& kernel, int id, DType dtype, int depth = 0) {
  constexpr int kDeepest = 4;
  const Instruction& own = kernel.body[id];
  if (own.dtype != DType::kF32 || depth > kDeepest) return false;
  if (own.code == Code::kConstant)
    return std::isfinite(own.scalar.real()) &&
           ir::Scalar::of_real(dtype, own.scalar.real()) == own.scalar;
  if (own.code != Code::kApply) return false;
  if (own.op == ir::Op::kCast) return kernel.body[own.arguments[0]].dtype == dtype;
  const int first = own.op == ir::Op::kWhere ? 1 : 0;
  return (own.op == ir::Op::kWhere || own.op == ir::Op::kMax || own.op == ir::Op::kMin) &&
         is_exactly(kernel, own.arguments[first], dtype, depth + 1) &&
         is_exactly(kernel, own.arguments[first + 1], dtype, depth + 1);
}

}  // namespace

Statements::Statements(const Kernel& kernel, const loop::Sweeps& sweeps, const LaunchShape& shape,
                       loop::SourceWriter& out)
    : kernel_(kernel),
      sweeps_(sweeps),
      shape_(shape),
      out_(out),
      lanes_(kernel, shape.axis, shape.packed ? shape.lanes : 1),
      quick_math_(kernel),
      math_name_(math_name),
      narrow_(fits_32_bits(kernel, shape)),
      kept_(kernel.body.size()) {}

bool Statements::varies(int id) const {
  if (shape_.lanes == 1) return false;
  return shape_.packed ? lanes_.varies(id) : sweeps_.depends_on(id, shape_.axis);
}

std::string Statements::index(Expr e, const Names& names, bool per_lane) {
  const auto variables = [&](Expr variable) -> std::string {
    if (variable->role == sym::Role::kIndirect) return names[variable->value];
    return per_lane && variable->value == shape_.axis ? "at" : "";
  };
  return out_.index(e, variables, narrow_);
}

// With the lane's number apart, so that lanes whose values agree are seen to share what follows.
std::string Statements::number_in_lane(Expr e, const Names& names) {
  sym::Context& context = *kernel_.context;
  const Expr lane = context.index(sym::Role::kLane, 0, context.constant(shape_.lanes));
  const Expr unit = context.index(sym::Role::kLane, 1, units(kernel_, shape_, shape_.axis));
  const auto variables = [&](Expr variable) -> std::string {
    if (variable->role == sym::Role::kIndirect) return names[variable->value];
    if (variable == unit) return cat("(a", shape_.axis, " / ", shape_.lanes, ')');
    return variable == lane ? "l" : "";
  };
  return out_.index(substitute(e, kernel_.axes[shape_.axis].variable, unit * shape_.lanes + lane),
                    variables, narrow_);
}

void Statements::locate(const std::string& position, const std::vector<Digit>& digits) {
  const Expr total = count(*kernel_.context, digits);
  // Not an index variable, since its extent may itself depend on the row.
  Expr rest =
      kernel_.context->index(sym::Role::kLane, 0, kernel_.context->constant(sym::kInfinity));
  std::map<int, Expr> values;
  for (const Digit& digit : digits) {
    Expr& value = values.try_emplace(digit.axis, total * 0).first->second;
    value = value + (&digit == &digits.back() ? rest : rest % digit.extent) * digit.weight;
    rest = rest / digit.extent;
  }
  const auto variables = [&](Expr v) { return v->role == sym::Role::kLane ? position : ""; };
  for (const auto& [axis, value] : values) {
    const int64_t scale = axis == shape_.axis && shape_.packed ? shape_.lanes : 1;
    out_.line("const ", integer_type(), " a", axis, " = ",
              out_.index(value * scale, variables, narrow_), ';');
    if (std::ranges::count(digits, axis, &Digit::axis) > 1) {
      out_.line("if (a", axis, " >= ", index(kernel_.axes[axis].extent), ") return;");
    }
  }
}

// `body` can use the lane's number `l`, its position `at`, and the guard that it is given.
void Statements::each_lane(const Guard& guard, const std::function<void(const Guard&)>& body) {
  out_.line("#pragma unroll");
  out_.block(cat("for (int l = 0; l < ", shape_.lanes, "; ++l)"), [&] {
    if (shape_.packed && !shape_.overhangs) {
      out_.line("const ", integer_type(), " at = a", shape_.axis, " + l;");
      return body(guard);
    }
    const std::string end = index(kernel_.axes[shape_.axis].extent);
    const std::string apart = shape_.packed ? "1" : index(units(kernel_, shape_, shape_.axis));
    out_.line("const ", integer_type(), " wanted = a", shape_.axis, " + l * (", apart,
              "), at = KILN_MIN(wanted, ", end, " - 1);");
    Guard narrower = guard;
    std::string& part = kernel_.axes[shape_.axis].reduced ? narrower.element : narrower.row;
    part = both(part, "wanted == at");
    body(narrower);
  });
}

bool Statements::is_packed(int id) const {
  return varies(id) && lanes_.is_aligned(id) &&
         (!shape_.overhangs || holds_whole_units(*kernel_.body[id].buffer, shape_.lanes));
}

bool Statements::is_in_pairs(int id) const {
  const Instruction& access = kernel_.body[id];
  return access.dtype == DType::kBF16 && is_packed(id) && !access.accumulates;
}

std::string Statements::pack_type(int id) const {
  if (is_in_pairs(id)) return cat("Pairs<", shape_.lanes, '>');
  return cat("Pack<", loop::memory_type(kernel_.body[id].dtype), ", ", shape_.lanes, '>');
}

std::string Statements::element(int id, const Names& names, bool per_lane) {
  const Instruction& access = kernel_.body[id];
  return cat(out_.pointer(access.buffer), '[', index(access.expr, names, per_lane), ']');
}

std::string Statements::expression(int id, const Names& names) {
  const Instruction& instruction = kernel_.body[id];
  if (instruction.code == Code::kApply) {
    if (instruction.op == ir::Op::kCast && is_half(instruction.dtype) &&
        is_exactly(kernel_, instruction.arguments[0], instruction.dtype))
      return names[instruction.arguments[0]];
    if (std::optional<std::string> quick = quick_math_.spell(id, names)) return std::move(*quick);
    std::vector<std::string> operands;
    operands.reserve(3);
    const int arity = traits(instruction.op).arity;
    for (int k = 0; k < arity; ++k) operands.push_back(names[instruction.arguments[k]]);
    const DType from = kernel_.body[instruction.arguments[arity - 1]].dtype;
    return loop::scalar_op(instruction.op, from, instruction.dtype, operands, math_name_);
  }
  if (instruction.code == Code::kLoad) {
    const std::string value = loop::from_memory(instruction.dtype, element(id, names, varies(id)));
    return instruction.mask == kNone ? value : cat(names[instruction.mask], " ? ", value, " : 0");
  }
  if (is_plain_number(instruction)) return out_.index(instruction.expr);
  if (instruction.code == Code::kIndex && shape_.packed && varies(id))
    return number_in_lane(instruction.expr, names);
  return index(instruction.expr, names, varies(id)) +
         (instruction.code == Code::kCondition ? " >= 0" : "");
}

void Statements::check(int id, const Names& names) {
  const Instruction& check = kernel_.body[id];
  const std::string& value = names[check.arguments[0]];
  const std::string mask = check.mask == kNone ? "" : names[check.mask];
  const bool binds = check.code == Code::kBind;
  const std::string fails =
      binds ? cat("(u64)", value, " >= (u64)(", index(check.expr), ')') : '!' + value;
  out_.line(when(both(mask, fails)), "{ fail(", quoted(complaint(check)), ", ",
            quoted(check.origin), "); return; }");
  if (binds)
    out_.line("const ", integer_type(), " t", id, " = ",
              mask.empty() ? value : cat(mask, " ? ", value, " : 0"), ';');
}

// Where a value is kept for later sweeps, or an empty string.
std::string Statements::keeping(int id) const {
  if (!kept_[id]) return "";
  const bool is_whole = !varies(id) || is_packed_load(id) || is_kept_in_pairs(id);
  return cat("kept", id, is_whole ? "[turn]" : "[turn][l]");
}

bool Statements::is_kept_in_pairs(int id) const {
  return kernel_.body[id].dtype == DType::kBF16 && varies(id) && !is_packed_load(id);
}

bool Statements::is_packed_load(int id) const {
  const Instruction& load = kernel_.body[id];
  return load.code == Code::kLoad && is_packed(id) && (load.mask == kNone || !varies(load.mask));
}

std::string Statements::lane_of_pack(int id, const std::string& pack) const {
  if (is_in_pairs(id)) return pack + ".get(l)";
  return loop::from_memory(kernel_.body[id].dtype, pack + ".lane[l]");
}

void Statements::load_pack(int id, Names& names) {
  const Instruction& load = kernel_.body[id];
  const std::string type = pack_type(id);
  const std::string address = cat("(const ", type, "*)&", element(id, names, false));
  const bool passes = shape_.lanes * bytes_of(load.dtype) == 16 && load.mask == kNone &&
                      streams_weight(kernel_, load);
  const std::string whole = passes ? cat("load_in_passing(", address, ')') : '*' + address;
  std::string name = keeping(id);
  out_.line(name.empty() ? cat("const ", type, " t", id) : name, " = ",
            load.mask == kNone ? whole : cat(names[load.mask], " ? ", whole, " : ", type, "{}"),
            ';');
  names[id] = lane_of_pack(id, name.empty() ? cat('t', id) : name);
}

void Statements::define(int id, Names& names) {
  const Instruction& instruction = kernel_.body[id];
  if (instruction.code == Code::kConstant) {
    names[id] = loop::literal(instruction.scalar, instruction.dtype);
    return;
  }
  if (instruction.is_check()) {
    check(id, names);
  } else {
    out_.line("const ", value_type(instruction.dtype), " t", id, " = ", expression(id, names), ';');
  }
  names[id] = cat('t', id);
  if (kept_[id])
    out_.line(keeping(id),
              is_kept_in_pairs(id) ? cat(".set(l, ", names[id], ");") : cat(" = ", names[id], ';'));
}

void Statements::store_element(int id, const std::string& value, const Names& names,
                               const Guard& guard) {
  const std::string where = element(id, names, varies(id));
  const Instruction& store = kernel_.body[id];
  if (!store.accumulates) {
    out_.line(when(guard), where, " = ", value, ';');
  } else if (store.reducer == ir::Reducer::kSum) {
    out_.line(when(guard), "atomic_add(&", where, ", ", value, ");");
  } else {
    out_.line(when(guard), "atomic_combine(&", where, ", ", value, ", ", combiner(store), ");");
  }
}

std::string Statements::stored_value(int id, const Names& names) const {
  return loop::to_memory(kernel_.body[id].dtype, names[kernel_.body[id].arguments[0]]);
}

// One instruction rounds both lanes of a pair.
void Statements::set_in_pair(int id, const Names& names) {
  const int value = kernel_.body[id].arguments[0];
  const int source = kernel_.body[value].arguments[0];
  const bool rounds = kernel_.body[value].applies(ir::Op::kCast) && !names[source].empty() &&
                      kernel_.body[source].dtype == DType::kF32 && names[source] != names[value];
  out_.line('t', id, rounds ? ".round(l, " : ".set(l, ", names[rounds ? source : value], ");");
}

std::string Statements::combiner(const Instruction& reduction) const {
  const std::string_view type = value_type(reduction.dtype);
  return cat("[](", type, " a, ", type, " b) -> ", type, " { return ", combine(reduction, "a", "b"),
             "; }");
}

std::string Statements::accumulator(int id) const {
  return cat('r', id, shape_.row_is_fastest && varies(id) ? "[l]" : "[0]");
}

// Writes an instruction for one lane, or for all if they agree.
void Statements::statement(int id, Names& names, const Guard& guard) {
  const Instruction& instruction = kernel_.body[id];
  if (instruction.code == Code::kReduce && keeps_state(instruction.reducer)) {
    out_.line(when(guard.element), "state", id, ".add(", names[instruction.arguments[0]],
              shape_.row_is_fastest && shape_.lanes > 1 ? ", l);" : ");");
  } else if (instruction.code == Code::kReduce) {
    out_.line(when(guard.element), accumulator(id), " = ",
              combine(instruction, accumulator(id), names[instruction.arguments[0]]), ';');
  } else if (instruction.code == Code::kScan) {
    out_.line("const ", value_type(instruction.dtype), " t", id, " = scan_row<",
              shape_.threads_per_row, ">(", names[instruction.arguments[0]], ", r", id,
              "[0], shared, ", combiner(instruction), ");");
    names[id] = cat('t', id);
  } else if (instruction.code != Code::kStore) {
    define(id, names);
  } else if (instruction.is_carried) {
    const std::string& value = names[instruction.arguments[0]];
    out_.line(when(guard), "carried", id,
              keeps_state(instruction.reducer) ? cat(".add(", value, ", l);")
              : kernel_.is_product()           ? cat("[l] += ", value, ';')
                                               : cat("[turn][l] += ", value, ';'));
  } else if (is_staged(id) && is_in_pairs(id)) {
    set_in_pair(id, names);
  } else if (is_staged(id)) {
    out_.line('t', id, ".lane[l] = ", stored_value(id, names), ';');
  } else {
    store_element(id, stored_value(id, names), names, guard);
  }
}

// Stores wait for all lanes' loads, unless their addresses exist only within a lane.
bool Statements::is_staged(int id) const {
  const Instruction& store = kernel_.body[id];
  if (store.code != Code::kStore || store.is_carried || !varies(id)) return false;
  return !store.expr.uses(sym::Role::kIndirect) || (is_packed(id) && !store.accumulates);
}

// First what all lanes share, and packed loads; then the lanes; then the stores.
void Statements::write(const std::vector<int>& goals, Names& names, const Guard& guard) {
  std::vector<int> per_lane;
  std::vector<int> last;
  for (const int id : sweeps_.needed(goals, [&](int other) { return !names[other].empty(); })) {
    const Instruction& instruction = kernel_.body[id];
    if (is_packed_load(id)) {
      load_pack(id, names);
    } else if (varies(id) || (instruction.code == Code::kReduce && shape_.lanes > 1)) {
      per_lane.push_back(id);
      if (!is_staged(id)) continue;
      out_.line(pack_type(id), " t", id, ';');
      last.push_back(id);
    } else if (instruction.code == Code::kStore) {
      last.push_back(id);
    } else {
      statement(id, names, guard);
    }
  }
  if (!per_lane.empty()) {
    each_lane(guard, [&](const Guard& lane_guard) {
      Names inner = names;
      for (const int id : per_lane) statement(id, inner, lane_guard);
    });
  }
  for (const int id : last) finish_store(id, names, guard);
}

void Statements::finish_store(int id, Names& names, const Guard& guard) {
  const Instruction& store = kernel_.body[id];
  if (!varies(id)) return statement(id, names, guard);
  if (is_packed(id) && !store.accumulates) {
    const std::string address = cat('(', pack_type(id), "*)&", element(id, names, false));
    const bool passes = store.is_set_aside && shape_.lanes * bytes_of(store.dtype) == 16 &&
                        store.buffer->overwrites == nullptr;
    return out_.line(when(guard), passes ? cat("store_in_passing(", address, ", t", id, ");")
                                         : cat('*', address, " = t", id, ';'));
  }
  each_lane(guard, [&](const Guard& lane_guard) {
    store_element(id, cat('t', id, ".lane[l]"), names, lane_guard);
  });
}

void Statements::hoist(const std::vector<int>& goals, Names& names,
                       const std::function<bool(int)>& changes) {
  std::vector<int> per_lane;
  for (const int id : sweeps_.needed(goals, [&](int other) { return !names[other].empty(); })) {
    if (changes(id) || kernel_.body[id].code == Code::kReduce) continue;
    if (is_packed_load(id)) {
      load_pack(id, names);
    } else if (varies(id)) {
      out_.line(value_type(kernel_.body[id].dtype), " h", id, '[', shape_.lanes, "];");
      per_lane.push_back(id);
    } else {
      define(id, names);
    }
  }
  if (per_lane.empty()) return;
  each_lane({}, [&](const Guard&) {
    for (const int id : per_lane) {
      define(id, names);
      out_.line('h', id, "[l] = ", names[id], ';');
      names[id] = cat('h', id, "[l]");
    }
  });
}

void Statements::load_across(int load, Names& names) {
  const DType dtype = kernel_.body[load].dtype;
  const std::string type = cat("Pack<", loop::memory_type(dtype), ", ", shape_.turns, '>');
  out_.line(type, " t", load, '[', shape_.lanes, "];");
  each_lane({}, [&](const Guard&) {
    out_.line('t', load, "[l] = *(const ", type, "*)&", element(load, names, true), ';');
  });
  names[load] = loop::from_memory(dtype, cat('t', load, "[l].lane[turn]"));
}

void Statements::keep(int id, int turns) {
  kept_[id] = true;
  if (is_packed_load(id)) return out_.line(pack_type(id), " kept", id, '[', turns, "];");
  if (is_kept_in_pairs(id))
    return out_.line("Pairs<", shape_.lanes, "> kept", id, '[', turns, "];");
  out_.line(value_type(kernel_.body[id].dtype), " kept", id, '[', turns, ']',
            varies(id) ? cat('[', shape_.lanes, "];") : ";");
}

std::string Statements::kept_value(int id) const {
  if (!kept_[id]) return "";
  if (is_packed_load(id)) return lane_of_pack(id, keeping(id));
  return keeping(id) + (is_kept_in_pairs(id) ? ".get(l)" : "");
}

}  // namespace kiln::cuda
