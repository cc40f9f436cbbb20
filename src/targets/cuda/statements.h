// Spells a kernel's instructions in CUDA C, for a thread that takes several lanes at a time.
#pragma once

#include "loop/source.h"
#include "targets/cuda/launch_shape.h"
#include "targets/cuda/quick_math.h"

namespace kiln::cuda {

// Each instruction's value in the scope being written, or an empty string. One that differs
// between lanes may use the lane's number, `l`.
using Names = std::vector<std::string>;

// Conditions under which a thread's element and row are its own, and not repeats. A repeated row
// is still reduced in full, since an index may be computed from the result.
struct Guard {
  std::string element;
  std::string row;
};

class Statements {
 public:
  Statements(const loop::Kernel& kernel, const loop::Sweeps& sweeps, const LaunchShape& shape,
             loop::SourceWriter& out);

  void name_math_by(loop::MathName names) { math_name_ = names; }

  // Of indices.
  std::string_view integer_type() const { return narrow_ ? "i32" : "i64"; }
  std::string index(Expr e) { return out_.index(e, {}, narrow_); }
  // What an access reaches, in its first lane.
  std::string element(int id, const Names& names, bool per_lane = false);
  std::string combiner(const loop::Instruction& reduction) const;
  std::string accumulator(int id) const;

  bool varies(int id) const;
  bool is_packed_load(int id) const;

  // Defines the axes that `digits` cover. The lanes' axis is defined as its first lane.
  void locate(const std::string& position, const std::vector<Digit>& digits);
  // Writes what `goals` need. Results are kept only where `guard` holds.
  void write(const std::vector<int>& goals, Names& names, const Guard& guard);
  // Computes, ahead of a loop, what `goals` need and that loop does not change.
  void hoist(const std::vector<int>& goals, Names& names, const std::function<bool(int)>& changes);

  // Fetches a load's values for all lanes, ahead of the loop over `turn` in a transposition.
  void load_across(int load, Names& names);
  // From now on, a value that is written in a loop over `turn` stays in registers.
  void keep(int id, int turns);
  // Its value in later loops over `turn`, or an empty string if it is not kept.
  std::string kept_value(int id) const;

 private:
  bool is_packed(int id) const;
  bool is_staged(int id) const;
  std::string index(Expr e, const Names& names, bool per_lane);
  std::string number_in_lane(Expr e, const Names& names);
  bool is_in_pairs(int id) const;
  std::string pack_type(int id) const;
  std::string lane_of_pack(int id, const std::string& pack) const;
  std::string keeping(int id) const;
  bool is_kept_in_pairs(int id) const;
  std::string expression(int id, const Names& names);
  void set_in_pair(int id, const Names& names);
  std::string stored_value(int id, const Names& names) const;

  void each_lane(const Guard& guard, const std::function<void(const Guard&)>& body);
  void check(int id, const Names& names);
  void load_pack(int id, Names& names);
  void define(int id, Names& names);
  void statement(int id, Names& names, const Guard& guard);
  void store_element(int id, const std::string& value, const Names& names, const Guard& guard);
  void finish_store(int id, Names& names, const Guard& guard);

  const loop::Kernel& kernel_;
  const loop::Sweeps& sweeps_;
  const LaunchShape& shape_;
  loop::SourceWriter& out_;
  loop::Lanes lanes_;
  QuickMath quick_math_;
  loop::MathName math_name_;
  bool narrow_;
  std::vector<bool> kept_;
};

}  // namespace kiln::cuda
