// Finds which numbers and sizes differ from call to call, and lets guards leave those open.
#pragma once

#include <unordered_set>

#include "python/guards/walk.h"

namespace kiln::python::guards {

// What has been seen at the end of each path from a function's arguments and state.
class History {
 public:
  // Of a walk that has noted its spots. Appends to `found`, if that is given, each number, tensor
  // and log that has varied, or with `wants_all` that could: see Found in _guards/variation.py.
  void note(const Walk& walk, nb::list* found = nullptr, bool wants_all = false);

 private:
  struct Seen {
    Tokens first;
    uint64_t varying = 0;  // a bit for each token
  };

  std::unordered_map<uint64_t, Seen> seen_;
};

// Stands for the place of a value: the nearest holder that can be changed, and the keys from there.
// It is zero if there is none.
uint64_t slot_of(const Walk& walk, int path);
uint64_t slot_of(PyObject* holder, PyObject* key);

// Which tokens of a call's arguments and state are left open, and where their values go.
class Openings {
 public:
  Openings() = default;
  // `loose` pairs a number's slot, or a tensor's id, with its tokens. `written` are slots.
  Openings(const Walk& arguments, const Walk& state, const nb::list& loose,
           const std::unordered_set<uint64_t>& written);

  const Marks& of_state() const { return state_; }
  bool admits(const Tokens& arguments, const Tokens& expected) const;
  // The values of the open tokens, in the order of `loose`. False if two of one slot differ.
  bool gather(const Tokens& arguments, const Tokens& state, Tokens& values) const;

 private:
  struct Source {
    bool is_in_state;
    size_t token;
    size_t value;
    bool is_first;
  };

  Marks arguments_;
  Marks state_;
  Tokens recorded_;
  std::vector<Source> sources_;
};

}  // namespace kiln::python::guards
