// A thread finds its row, and makes each sweep over its share of the row's units. A thread past
// the end repeats the last row or unit and discards the result, so that loads need no branch and
// every thread reaches every barrier.
#include "cuda/generate.h"

#include <algorithm>

#include "cuda/launch_shape.h"
#include "kernel/preludes.h"

namespace kiln::cuda {
namespace {

using kernel::Code;
using kernel::Instruction;
using kernel::Kernel;
using kernel::kNone;
using kernel::value_type;

// Each instruction's value in the scope being written, or an empty string. One that differs
// between lanes may use the lane's number, `l`.
using Names = std::vector<std::string>;

// Conditions under which a thread's element and row are its own, and not repeats. A repeated row
// is still reduced in full, since an index may be computed from the result.
struct Guard {
  std::string element;
  std::string row;
};

std::string both(const std::string& a, const std::string& b) {
  return a.empty() || b.empty() ? a + b : cat(a, " && ", b);
}

// A value made of sizes alone, such as a seed, is 64 bits wide whatever the indices are.
bool is_plain_number(const Instruction& instruction) {
  return instruction.code == Code::kIndex && !instruction.expr.uses_indices();
}

bool fits_32_bits(const Kernel& kernel, const LaunchShape& shape) {
  constexpr int64_t kLimit = INT32_MAX / 2;  // leaves room for the threads past the end
  bool fits = true;
  const auto inspect = [&](Expr e) {
    double reach = std::max(static_cast<double>(e->hi), -static_cast<double>(e->lo));
    for (const auto& [factor, term] : e->terms) {
      const double size = std::max(static_cast<double>(term->hi), -static_cast<double>(term->lo));
      if (factor < 0) reach -= static_cast<double>(factor) * size;
    }
    fits &= reach < kLimit;
  };
  for (const Instruction& instruction : kernel.body) {
    if (instruction.expr && !is_plain_number(instruction)) sym::visit(instruction.expr, inspect);
  }
  for (const kernel::Axis& axis : kernel.axes) sym::visit(axis.extent, inspect);
  inspect(count(*kernel.context, shape.row_digits));
  inspect(count(*kernel.context, shape.element_digits));
  return fits;
}

class Generator {
 public:
  Generator(const Kernel& kernel, const Target& target)
      : kernel_(kernel),
        sweeps_(kernel),
        shape_(choose_launch_shape(kernel, sweeps_, target)),
        lanes_(kernel, shape_.axis, shape_.packed ? shape_.lanes : 1),
        out_(kernel),
        narrow_(fits_32_bits(kernel, shape_)),
        int_(narrow_ ? "i32" : "i64") {}

  kernel::Source run() {
    const Expr rows = count(*kernel_.context, shape_.row_digits);
    out_.source().work = sym::ceil_div(rows, shape_.rows_per_block);
    Names names(kernel_.body.size());
    if (shape_.element_digits.empty()) {
      out_.line("const ", int_, " row = (", int_, ")blockIdx.x * ", shape_.threads(),
                " + threadIdx.x;");
      out_.line("if (row >= ", index(rows), ") return;");
      locate("row", shape_.row_digits);
      write(sweeps_.goals(0), names, {});
    } else {
      reduction(rows, names);
    }
    return finish();
  }

 private:
  bool varies(int id) const {
    if (shape_.lanes == 1) return false;
    return shape_.packed ? lanes_.varies(id) : sweeps_.depends_on(id, shape_.axis);
  }

  bool is_packed(int id) const { return varies(id) && lanes_.is_aligned(id); }

  std::string index(Expr e) { return out_.index(e, {}, narrow_); }

  std::string index(Expr e, const Names& names, bool per_lane) {
    const auto variables = [&](Expr variable) -> std::string {
      if (variable->role == sym::Role::kIndirect) return names[variable->value];
      return per_lane && variable->value == shape_.axis ? "at" : "";
    };
    return out_.index(e, variables, narrow_);
  }

  // Defines the axes that `digits` cover. The lanes' axis is defined as its first lane.
  void locate(const std::string& position, const std::vector<Digit>& digits) {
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
      out_.line("const ", int_, " a", axis, " = ", out_.index(value * scale, variables, narrow_),
                ';');
      if (std::ranges::count(digits, axis, &Digit::axis) > 1) {
        out_.line("if (a", axis, " >= ", index(kernel_.axes[axis].extent), ") return;");
      }
    }
  }

  // `body` can use the lane's number `l`, its position `at`, and the guard that it is given.
  template <typename Body>
  void each_lane(const Guard& guard, const Body& body) {
    out_.line("#pragma unroll");
    out_.block(cat("for (int l = 0; l < ", shape_.lanes, "; ++l)"), [&] {
      if (shape_.packed) {
        out_.line("const ", int_, " at = a", shape_.axis, " + l;");
        return body(guard);
      }
      const std::string end = index(kernel_.axes[shape_.axis].extent);
      out_.line("const ", int_, " wanted = a", shape_.axis, " + l * (",
                index(units(kernel_, shape_, shape_.axis)), "), at = KILN_MIN(wanted, ", end,
                " - 1);");
      Guard narrower = guard;
      std::string& part = kernel_.axes[shape_.axis].reduced ? narrower.element : narrower.row;
      part = both(part, "wanted == at");
      body(narrower);
    });
  }

  static std::string when(const std::string& condition) {
    return condition.empty() ? "" : cat("if (", condition, ") ");
  }
  static std::string when(const Guard& guard) { return when(both(guard.row, guard.element)); }

  std::string pack_type(DType dtype) const {
    return cat("Pack<", kernel::memory_type(dtype), ", ", shape_.lanes, '>');
  }

  std::string element(int id, const Names& names, bool per_lane) {
    const Instruction& access = kernel_.body[id];
    return cat(out_.pointer(access.buffer), '[', index(access.expr, names, per_lane), ']');
  }

  std::string expression(int id, const Names& names) {
    const Instruction& instruction = kernel_.body[id];
    if (instruction.code == Code::kApply) {
      std::vector<std::string> operands;
      operands.reserve(3);
      const int arity = traits(instruction.op).arity;
      for (int k = 0; k < arity; ++k) operands.push_back(names[instruction.arguments[k]]);
      const DType from = kernel_.body[instruction.arguments[arity - 1]].dtype;
      return kernel::scalar_op(instruction.op, from, instruction.dtype, operands,
                               kernel::c_math_name);
    }
    if (instruction.code == Code::kLoad) {
      const std::string value =
          kernel::from_memory(instruction.dtype, element(id, names, varies(id)));
      return instruction.mask == kNone ? value : cat(names[instruction.mask], " ? ", value, " : 0");
    }
    if (is_plain_number(instruction)) return out_.index(instruction.expr);
    return index(instruction.expr, names, varies(id)) +
           (instruction.code == Code::kCondition ? " >= 0" : "");
  }

  void check(int id, const Names& names) {
    const Instruction& check = kernel_.body[id];
    const std::string& value = names[check.arguments[0]];
    const std::string mask = check.mask == kNone ? "" : names[check.mask];
    const bool binds = check.code == Code::kBind;
    const std::string fails =
        binds ? cat("(u64)", value, " >= (u64)(", index(check.expr), ')') : '!' + value;
    out_.line(when(both(mask, fails)), "{ fail(", quoted(complaint(check)), ", ",
              quoted(check.origin), "); return; }");
    if (binds)
      out_.line("const ", int_, " t", id, " = ",
                mask.empty() ? value : cat(mask, " ? ", value, " : 0"), ';');
  }

  // Where a load is kept for later sweeps, or an empty string.
  std::string keeping(int id) const {
    if (kept_.empty() || !kept_[id]) return "";
    return cat("kept", id, varies(id) && !is_packed_load(id) ? "[turn][l]" : "[turn]");
  }

  bool is_packed_load(int id) const {
    const Instruction& load = kernel_.body[id];
    return load.code == Code::kLoad && is_packed(id) && (load.mask == kNone || !varies(load.mask));
  }

  std::string lane_of_pack(int id, const std::string& pack) const {
    return kernel::from_memory(kernel_.body[id].dtype, pack + ".lane[l]");
  }

  void load_pack(int id, Names& names) {
    const Instruction& load = kernel_.body[id];
    const std::string type = pack_type(load.dtype);
    const std::string whole = cat("*(const ", type, "*)&", element(id, names, false));
    std::string name = keeping(id);
    out_.line(name.empty() ? cat("const ", type, " t", id) : name, " = ",
              load.mask == kNone ? whole : cat(names[load.mask], " ? ", whole, " : ", type, "{}"),
              ';');
    names[id] = lane_of_pack(id, name.empty() ? cat('t', id) : name);
  }

  void define(int id, Names& names) {
    const Instruction& instruction = kernel_.body[id];
    if (instruction.code == Code::kConstant) {
      names[id] = kernel::literal(instruction.scalar, instruction.dtype);
      return;
    }
    if (instruction.is_check()) {
      check(id, names);
    } else {
      out_.line("const ", value_type(instruction.dtype), " t", id, " = ", expression(id, names),
                ';');
    }
    names[id] = cat('t', id);
    if (const std::string kept = keeping(id); !kept.empty()) out_.line(kept, " = ", names[id], ';');
  }

  void store_element(int id, const std::string& value, const Names& names, const Guard& guard) {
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

  std::string stored_value(int id, const Names& names) const {
    return kernel::to_memory(kernel_.body[id].dtype, names[kernel_.body[id].arguments[0]]);
  }

  std::string combine(const Instruction& reduction, const std::string& a,
                      const std::string& b) const {
    return kernel::scalar_op(traits(reduction.reducer).combine, reduction.dtype, reduction.dtype,
                             std::array{a, b}, kernel::c_math_name);
  }

  std::string combiner(const Instruction& reduction) const {
    const std::string_view type = value_type(reduction.dtype);
    return cat("[](", type, " a, ", type, " b) -> ", type, " { return ",
               combine(reduction, "a", "b"), "; }");
  }

  static std::string identity(const Instruction& reduction) {
    return kernel::literal(ir::identity(reduction.reducer, reduction.dtype), reduction.dtype);
  }

  std::string accumulator(int id) const { return cat('r', id, varies_by_row(id) ? "[l]" : "[0]"); }
  bool varies_by_row(int id) const { return shape_.row_is_fastest && varies(id); }

  // Writes an instruction for one lane, or for all if they agree.
  void statement(int id, Names& names, const Guard& guard) {
    const Instruction& instruction = kernel_.body[id];
    if (instruction.code == Code::kReduce) {
      out_.line(when(guard.element), accumulator(id), " = ",
                combine(instruction, accumulator(id), names[instruction.arguments[0]]), ';');
    } else if (instruction.code == Code::kScan) {
      out_.line("const ", value_type(instruction.dtype), " t", id, " = scan_row<",
                shape_.threads_per_row, ">(", names[instruction.arguments[0]], ", r", id,
                "[0], shared, ", combiner(instruction), ");");
      names[id] = cat('t', id);
    } else if (instruction.code != Code::kStore) {
      define(id, names);
    } else if (is_staged(id)) {
      out_.line('t', id, ".lane[l] = ", stored_value(id, names), ';');
    } else {
      store_element(id, stored_value(id, names), names, guard);
    }
  }

  // Stores wait for all lanes' loads, unless their addresses exist only within a lane.
  bool is_staged(int id) const {
    const Instruction& store = kernel_.body[id];
    if (store.code != Code::kStore || !varies(id)) return false;
    return !store.expr.uses(sym::Role::kIndirect) || (is_packed(id) && !store.accumulates);
  }

  // Writes what `goals` need: first what all lanes share, and packed loads; then the lanes; then
  // the stores. Results are kept only where `guard` holds.
  void write(const std::vector<int>& goals, Names& names, const Guard& guard) {
    std::vector<int> per_lane;
    std::vector<int> last;
    for (const int id : sweeps_.needed(goals, [&](int other) { return !names[other].empty(); })) {
      const Instruction& instruction = kernel_.body[id];
      if (is_packed_load(id)) {
        load_pack(id, names);
      } else if (varies(id) || (instruction.code == Code::kReduce && shape_.lanes > 1)) {
        per_lane.push_back(id);
        if (!is_staged(id)) continue;
        out_.line(pack_type(instruction.dtype), " t", id, ';');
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

  void finish_store(int id, Names& names, const Guard& guard) {
    const Instruction& store = kernel_.body[id];
    if (!varies(id)) return statement(id, names, guard);
    if (is_packed(id) && !store.accumulates) {
      return out_.line(when(guard), "*(", pack_type(store.dtype), "*)&", element(id, names, false),
                       " = t", id, ';');
    }
    each_lane(guard, [&](const Guard& lane_guard) {
      store_element(id, cat('t', id, ".lane[l]"), names, lane_guard);
    });
  }

  // Computes, ahead of a sweep, what it needs that is the same for the whole row.
  void hoist(const std::vector<int>& goals, Names& names) {
    std::vector<int> per_lane;
    for (const int id : sweeps_.needed(goals, [&](int other) { return !names[other].empty(); })) {
      if (sweeps_.is_per_element(id) || kernel_.body[id].code == Code::kReduce) continue;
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

  std::vector<int> in_sweep(int sweep) const {
    return sweeps_.needed(sweeps_.goals(sweep), [](int) { return false; });
  }

  // Loads that several sweeps need stay in registers.
  void declare_kept_loads() {
    std::vector<int> uses(kernel_.body.size());
    kept_.resize(kernel_.body.size());
    for (int sweep = 0; sweep < sweeps_.count(); ++sweep) {
      for (const int id : in_sweep(sweep)) {
        const Instruction& load = kernel_.body[id];
        if (load.code != Code::kLoad || !sweeps_.is_per_element(id) || ++uses[id] != 2) continue;
        kept_[id] = true;
        const bool packs = is_packed_load(id);
        out_.line(packs ? pack_type(load.dtype) : cat(value_type(load.dtype)), " kept", id, '[',
                  shape_.unrolled, ']', varies(id) && !packs ? cat('[', shape_.lanes, "];") : ";");
      }
    }
  }

  void sweep(int number, Names& names) {
    const Expr length = count(*kernel_.context, shape_.element_digits);
    const int threads = shape_.threads_per_row;
    const bool is_ragged = shape_.unrolled != 0 ? !length.is(int64_t{shape_.unrolled} * threads)
                                                : kernel_.has(Code::kScan);
    std::string head = cat("for (", int_, " next = thread; next", is_ragged ? " - thread" : "",
                           " < ", index(length), "; next += ", threads, ')');
    if (shape_.unrolled != 0)
      head = cat("for (int turn = 0; turn < ", shape_.unrolled, "; ++turn)");
    const bool is_light = in_sweep(number).size() * shape_.lanes < 200 && !kernel_.has(Code::kScan);
    out_.line("#pragma unroll", shape_.unrolled != 0 ? "" : (is_light ? " 4" : " 1"));
    out_.block(head, [&] {
      if (shape_.unrolled != 0) out_.line("const ", int_, " next = thread + turn * ", threads, ';');
      out_.line("const ", int_,
                " unit = ", is_ragged ? cat("KILN_MIN(next, ", index(length - 1), ");") : "next;");
      locate("unit", shape_.element_digits);
      Names inner = names;
      write(sweeps_.goals(number), inner, {is_ragged ? "unit == next" : "", "is_row"});
    });
    for (const int id : in_sweep(number)) {
      const std::string kept = keeping(id);
      if (!kept.empty()) names[id] = is_packed_load(id) ? lane_of_pack(id, kept) : kept;
    }
  }

  void reduction(Expr rows, Names& names) {
    const int threads = shape_.threads_per_row;
    const int stride = shape_.row_is_fastest && threads > 1 ? shape_.rows_per_block : 1;
    const int lanes_per_thread = shape_.row_is_fastest ? shape_.lanes : 1;
    const int divisor = shape_.row_is_fastest ? shape_.rows_per_block : threads;
    int widest = 4;
    for (const Instruction& instruction : kernel_.body)
      widest = std::max(widest, bytes_of(instruction.dtype));
    out_.line("__shared__ u64 shared[",
              std::max(shape_.threads() / 32 * stride * lanes_per_thread * widest / 8, 1), "];");
    out_.line("const int thread = threadIdx.x", shape_.row_is_fastest ? " / " : " % ", divisor,
              ';');
    out_.line("const ", int_, " wanted_row = (", int_, ")blockIdx.x * ", shape_.rows_per_block,
              " + threadIdx.x", shape_.row_is_fastest ? " % " : " / ", divisor, ';');
    const bool is_exact = sym::is_multiple(rows, shape_.rows_per_block);
    out_.line("const bool is_row = ", is_exact ? "true" : cat("wanted_row < ", index(rows)), ';');
    out_.line("const ", int_, " row = is_row ? wanted_row : ", index(rows - 1), ';');
    locate("row", shape_.row_digits);
    if (shape_.unrolled != 0) declare_kept_loads();
    for (int number = 0; number < sweeps_.count(); ++number) {
      hoist(sweeps_.goals(number), names);
      std::vector<int> reductions;
      for (const int id : in_sweep(number)) {
        const Instruction& reduction = kernel_.body[id];
        if (reduction.code != Code::kReduce && reduction.code != Code::kScan) continue;
        const std::vector<std::string> start(lanes_per_thread, identity(reduction));
        out_.line(value_type(reduction.dtype), " r", id, "[] = {", join(start), "};");
        if (reduction.code == Code::kReduce) reductions.push_back(id);
      }
      sweep(number, names);
      for (const int id : reductions) {
        out_.line("reduce_row<", threads, ", ", stride, ", ", lanes_per_thread, ">(r", id,
                  ", shared, ", combiner(kernel_.body[id]), ");");
        names[id] = accumulator(id);
      }
    }
    if (sweeps_.row_goals().empty()) return;
    // Other threads may still have to read what is about to be overwritten.
    if (sweeps_.works_in_place()) out_.line("__syncthreads();");
    out_.block("if (is_row && thread == 0)", [&] { write(sweeps_.row_goals(), names, {}); });
  }

  kernel::Source finish() {
    kernel::Source& source = out_.source();
    source.width = shape_.threads();
    std::vector<std::string> parameters;
    parameters.reserve(source.buffers.size() + source.sizes.size());
    for (size_t k = 0; k < source.buffers.size(); ++k) {
      parameters.push_back(cat(out_.pointer_type(k), " __restrict__ p", k));
    }
    for (size_t k = 0; k < source.sizes.size(); ++k) parameters.push_back(cat("i64 s", k));
    source.definition = cat('(', join(parameters), ") {\n", out_.body(), "}\n");
    return std::move(source);
  }

  const Kernel& kernel_;
  kernel::Sweeps sweeps_;
  LaunchShape shape_;
  kernel::Lanes lanes_;
  kernel::SourceWriter out_;
  bool narrow_;
  std::string_view int_;
  std::vector<bool> kept_;
};

}  // namespace

kernel::Source generate(const Kernel& kernel, const Target& target) {
  return Generator(kernel, target).run();
}

kernel::Source copier() {
  return {.kind = "copy",
          .definition = "(u8* to, const u8* from, i64 bytes) { copy_bytes(to, from, bytes); }\n",
          .width = 256};
}

std::string prelude() { return cat(preludes::device, preludes::scalar); }

std::string function(const std::string& name, const kernel::Source& source) {
  return cat("\nextern \"C\" __global__ void __launch_bounds__(", source.width, ") ", name,
             source.definition);
}

}  // namespace kiln::cuda
