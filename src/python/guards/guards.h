// Decides whether a call would do what a recorded one did.
#pragma once

#include "python/guards/variation.h"

namespace kiln::python::guards {

// The state that a check has found. Python may keep it, to ask later what has changed.
struct Snapshot final : Walk {
  using Walk::Walk;
};

struct Arguments final : Walk {
  using Walk::Walk;
  // The Snapshot that last passed a check with these.
  nb::object state = nb::none();
  // The values of the tokens that this check left open.
  Tokens open_values;

  int traverse(visitproc visit, void* arg) const override;
};

// The state is whatever the code of a call can read, starting from what is watched and from the
// modules among its arguments. It is compared by structure, so a parameter may be replaced by one
// like it. That takes a walk, which stamps spare while nothing has changed.
class Guards {
 public:
  // They expect the state as the call found it: see Opened in _guards/variation.py. `watched` holds
  // a dict, a key and whether its value is opened; or else an object and None twice. `questions`
  // pairs functions with what they must give.
  Guards(Types& types, const Arguments& arguments, nb::list watched, const nb::set& names,
         const nb::set& whole_ids, const nb::list& questions, nb::handle opened);

  // The latest, or None after `let_go`.
  const nb::object& snapshot() const { return snapshot_; }
  // Drops the snapshot if that would keep alive what the state holds only weakly.
  void let_go();
  // The keys that led to a difference in the state when it was last checked, or None.
  const nb::object& difference() const { return difference_; }
  // What `check` gives, by position among the arguments' objects followed by the state's.
  void pick(std::vector<int> positions) { picks_ = std::move(positions); }
  // The first function that gives another answer, or None.
  nb::object changed_answer() const;
  bool expects_as(const Guards& other) const { return expected_ == other.expected_; }
  bool admits(const Arguments& arguments) const {
    return openings_.admits(arguments.tokens(), expected_arguments_);
  }
  // Adds to `found` what has varied in the state that these guard, as it is now.
  void find_varying(History& history, const Arguments& arguments, nb::list found);
  // The picked objects, or None.
  nb::object check(Arguments& arguments);

  int traverse(visitproc visit, void* arg) const;

 private:
  // Gives a new snapshot.
  nb::object walk(const nb::list& roots, Reads reads, const Tokens* expected);
  static uint64_t overlap(const Walk& arguments, const Walk& state);

  Types& types_;
  nb::list watched_;
  nb::object names_;
  std::vector<bool> whole_positions_;
  nb::list anchors_;
  nb::list questions_;  // function and answer, in turn
  Tokens expected_;
  Tokens expected_arguments_;
  Openings openings_;
  bool has_stale_snapshot_ = false;
  uint64_t expected_overlap_ = 0;
  std::vector<int> picks_;
  nb::object snapshot_;
  nb::object difference_ = nb::none();
};

}  // namespace kiln::python::guards
