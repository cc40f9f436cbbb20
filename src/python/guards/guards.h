// Decides whether a call would do what a recorded one did.
#pragma once

#include <memory>

#include "python/guards/walk.h"

namespace kiln::python::guards {

// The state is whatever can be reached from the function, from modules among its arguments, and
// from the entries and classes that are watched. It is compared by structure, so a parameter may be
// replaced by one like it. That takes a walk, which stamps spare while nothing has changed.
class Guards {
 public:
  Guards(Types& types, nb::handle function, const nb::list& roots, const nb::set& ignored);

  // `name` is None for a class. Both add to what is expected, as it is now.
  void watch(nb::handle where, nb::handle name);
  // The objects of the latest walk.
  const nb::list& objects() const { return walk_->objects; }
  const nb::object& heavy_names() const { return walk_->heavy_names; }
  // Walks again. Gives None, or the path to the first difference.
  nb::object compare(const nb::list& roots);

  // Ends the recording. `settings` pairs functions with what they must return. `picks` are
  // positions among the arguments' objects followed by the state's.
  void seal(const Walk& arguments, const nb::list& settings, std::vector<int> picks);
  // Takes over what `other` watches, if it expects all that this does and maybe more.
  bool extend_from(const Guards& other);
  bool settings_hold() const;
  // The picked objects, or None.
  nb::object check(const Walk& arguments);
  // Why the state did not match when last checked.
  const nb::object& difference() const { return walk_->difference; }

  int traverse(visitproc visit, void* arg) const;

 private:
  std::shared_ptr<Walk> walk(const nb::list& roots, const Tokens* expected) const;
  static uint64_t overlap(const Walk& arguments, const Walk& state);

  Types& types_;
  nb::object function_;
  nb::set ignored_;
  nb::list watched_;  // where and name, in turn
  nb::list anchors_;
  nb::list settings_;  // function and value, in turn
  Tokens expected_;
  uint64_t expected_overlap_ = 0;
  std::vector<int> picks_;
  std::shared_ptr<Walk> walk_;
};

}  // namespace kiln::python::guards
