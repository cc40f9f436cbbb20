#include "python/guards/guards.h"

#include <algorithm>

#include "base/hash.h"

namespace kiln::python::guards {
namespace {

void visit_watched(Walk& walk, nb::handle where, nb::handle name) {
  name.is_none() ? walk.visit_class(where.ptr()) : walk.visit_entry(where.ptr(), name.ptr());
}

bool are_same(const nb::list& a, const nb::list& b) {
  bool same = a.size() == b.size();
  for (size_t k = 0; same && k < a.size(); ++k) same = a[k].ptr() == b[k].ptr();
  return same;
}

}  // namespace

Guards::Guards(Types& types, nb::handle function, const nb::list& roots, const nb::set& ignored)
    : types_(types),
      function_(nb::borrow(function)),
      ignored_(nb::steal<nb::set>(PySet_New(ignored.ptr()))),
      walk_(walk(roots, nullptr)) {
  expected_ = walk_->tokens();
  anchors_ = walk_->anchors;
}

std::shared_ptr<Walk> Guards::walk(const nb::list& roots, const Tokens* expected) const {
  auto made = std::make_shared<Walk>(types_, ignored_, expected);
  made->visit(function_.ptr());
  made->roots.extend(roots);
  for (const nb::handle root : roots) made->visit(root.ptr());
  for (size_t k = 0; k < watched_.size(); k += 2)
    visit_watched(*made, watched_[k], watched_[k + 1]);
  made->stop_comparing();
  return made;
}

void Guards::watch(nb::handle where, nb::handle name) {
  watched_.append(where);
  watched_.append(name);
  visit_watched(*walk_, where, name);
  const Tokens& tokens = walk_->tokens();
  expected_.insert(expected_.end(), tokens.begin() + std::ssize(expected_), tokens.end());
}

nb::object Guards::compare(const nb::list& roots) {
  // Another thread may extend the original while this one walks.
  const Tokens expected = expected_;
  const std::shared_ptr<Walk> made = walk(roots, &expected);
  walk_ = made;
  return made->difference;
}

// Which of the arguments are also part of the state.
uint64_t Guards::overlap(const Walk& arguments, const Walk& state) {
  uint64_t hash = 1;
  for (const nb::handle object : arguments.objects)
    hash = mix(hash, state.position_of(object.ptr()));
  return hash;
}

void Guards::seal(const Walk& arguments, const nb::list& settings, std::vector<int> picks) {
  expected_overlap_ = overlap(arguments, *walk_);
  for (const nb::handle pair : settings) settings_.extend(pair);
  picks_ = std::move(picks);
  nb::list anchors;
  anchors.extend(anchors_);
  anchors.extend(arguments.anchors);
  anchors_ = std::move(anchors);
}

bool Guards::extend_from(const Guards& other) {
  if (other.expected_.size() < expected_.size() ||
      !std::equal(expected_.begin(), expected_.end(), other.expected_.begin()))
    return false;
  anchors_.extend(other.anchors_);
  for (size_t k = watched_.size(); k < other.watched_.size(); ++k)
    watched_.append(other.watched_[k]);
  expected_ = other.expected_;
  compare(walk_->roots);
  return true;
}

bool Guards::settings_hold() const {
  for (size_t k = 0; k < settings_.size(); k += 2) {
    const nb::object now = settings_[k]();
    if (!now.is(settings_[k + 1]) && !now.equal(settings_[k + 1])) return false;
  }
  return true;
}

nb::object Guards::check(const Walk& arguments) {
  if (!settings_hold()) return nb::none();
  std::shared_ptr<Walk> state = walk_;
  if (!are_same(state->roots, arguments.roots) || !state->stamps().hold()) {
    compare(arguments.roots);
    state = walk_;
  }
  if (!state->difference.is_none() || overlap(arguments, *state) != expected_overlap_)
    return nb::none();
  const auto given = static_cast<int>(arguments.objects.size());
  nb::list picked;
  for (const int k : picks_)
    picked.append(k < given ? arguments.objects[k] : state->objects[k - given]);
  return picked;
}

int Guards::traverse(visitproc visit, void* arg) const {
  for (const nb::handle held :
       {nb::handle(function_), nb::handle(watched_), nb::handle(anchors_), nb::handle(settings_)})
    Py_VISIT(held.ptr());
  return walk_->traverse(visit, arg);
}

}  // namespace kiln::python::guards
