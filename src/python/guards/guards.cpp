#include "python/guards/guards.h"

#include <utility>

#include "base/hash.h"
#include "capture/trace.h"

namespace kiln::python::guards {
namespace {

bool are_same(const nb::list& a, const nb::list& b) {
  bool same = a.size() == b.size();
  for (size_t k = 0; same && k < a.size(); ++k) same = a[k].ptr() == b[k].ptr();
  return same;
}

}  // namespace

int Arguments::traverse(visitproc visit, void* arg) const {
  Py_VISIT(state.ptr());
  return Walk::traverse(visit, arg);
}

Guards::Guards(Types& types, const Arguments& arguments, nb::list watched, const nb::set& names,
               const nb::set& whole_ids, const nb::list& questions, nb::handle opened)
    : types_(types), watched_(std::move(watched)), names_(names) {
  Reads reads{.notes_spots = !opened.is_none()};
  const nb::object old_items =
      reads.notes_spots ? nb::object(opened.attr("old_items")) : nb::dict();
  const nb::object old_contents =
      reads.notes_spots ? nb::object(opened.attr("old_contents")) : nb::dict();
  if (reads.notes_spots && nb::len(old_items) + nb::len(old_contents) != 0) {
    reads.old_items = old_items;
    reads.old_contents = old_contents;
    has_stale_snapshot_ = true;
  }
  Walk given(types, reads, nullptr);
  reads.names = names;
  reads.whole_ids = whole_ids;
  snapshot_ = walk(arguments.roots, reads, nullptr);
  const Snapshot& state = *nb::inst_ptr<Snapshot>(snapshot_);
  expected_arguments_ = arguments.tokens();
  if (reads.notes_spots) {
    given.visit_arguments(opened.attr("args").ptr(), opened.attr("kwargs").ptr());
    nb::cast<History&>(opened.attr("history")).note(state);
    std::unordered_set<uint64_t> written;
    for (const nb::handle place : opened.attr("written"))
      written.insert(slot_of(place[0].ptr(), place[1].ptr()));
    const nb::list loose(opened.attr("loose"));
    if (!loose.empty() && given.tokens() != expected_arguments_)
      throw capture::Refusal("it changes its arguments in a way that Kiln cannot repeat");
    openings_ = Openings(given, state, loose, written);
  }
  whole_positions_ = state.whole_positions();
  expected_ = state.tokens();
  expected_overlap_ = overlap(arguments, state);
  anchors_.extend(state.anchors);
  anchors_.extend(arguments.anchors);
  for (const nb::handle pair : questions) questions_.extend(pair);
}

nb::object Guards::walk(const nb::list& roots, Reads reads, const Tokens* expected) {
  reads.weak_references_come_last = true;
  Snapshot made(types_, reads, expected);
  made.roots.extend(roots);
  uint64_t count = 0;
  for (const nb::handle root : roots) made.visit_root(root.ptr(), ++count);
  for (const nb::handle item : watched_) {
    const nb::object where = item[0];
    const nb::object is_opened = item[2];
    is_opened.is_none() ? made.visit_root(where.ptr(), reinterpret_cast<uintptr_t>(where.ptr()))
                        : made.visit_entry(where.ptr(), item[1].ptr(), is_opened.is(Py_True));
  }
  made.finish();
  return nb::cast(std::move(made));
}

void Guards::find_varying(History& history, const Arguments& arguments, nb::list found) {
  const nb::object held =
      walk(arguments.roots,
           {.names = names_, .whole_positions = &whole_positions_, .notes_spots = true}, nullptr);
  history.note(*nb::inst_ptr<Snapshot>(held), &found);
}

// Which of the arguments are also part of the state.
uint64_t Guards::overlap(const Walk& arguments, const Walk& state) {
  uint64_t hash = 1;
  for (const nb::handle object : arguments.objects)
    hash = mix(hash, state.position_of(object.ptr()));
  return hash;
}

nb::object Guards::changed_answer() const {
  for (size_t k = 0; k < questions_.size(); k += 2) {
    const nb::object now = questions_[k]();
    if (!now.is(questions_[k + 1]) && !now.equal(questions_[k + 1])) return questions_[k];
  }
  return nb::none();
}

void Guards::let_go() {
  if (std::exchange(has_stale_snapshot_, false) ||
      (!snapshot_.is_none() && nb::inst_ptr<Snapshot>(snapshot_)->holds_weak_referent))
    snapshot_ = nb::none();
}

nb::object Guards::check(Arguments& arguments) {
  if (!admits(arguments) || !changed_answer().is_none()) return nb::none();
  // Another thread may replace the snapshot while this one uses it.
  nb::object held = snapshot_;
  Snapshot* last = held.is_none() ? nullptr : nb::inst_ptr<Snapshot>(held);
  const Marks& marks = openings_.of_state();
  // A call that awaits its backward pass keeps the snapshot, to put the state back as it was.
  if (last == nullptr || !are_same(last->roots, arguments.roots) ||
      !last->refresh(expected_, marks, Py_REFCNT(held.ptr()) == 2 && last->difference.is_none()) ||
      !last->stamps().hold()) {
    held = walk(arguments.roots,
                {.names = names_,
                 .whole_positions = &whole_positions_,
                 .marks = marks.empty() ? nullptr : &marks},
                &expected_);
    snapshot_ = held;
    let_go();
  }
  const Snapshot& state = *nb::inst_ptr<Snapshot>(held);
  difference_ = state.difference;
  if (!state.difference.is_none() || overlap(arguments, state) != expected_overlap_ ||
      !openings_.gather(arguments.tokens(), state.tokens(), arguments.open_values))
    return nb::none();
  const auto given = static_cast<int>(arguments.objects.size());
  nb::object picked = nb::steal(PyList_New(std::ssize(picks_)));
  if (!picked) throw nb::python_error();
  for (Py_ssize_t at = 0; const int k : picks_) {
    nb::object own = k < given ? arguments.objects[k] : state.objects[k - given];
    PyList_SetItem(picked.ptr(), at++, own.release().ptr());
  }
  arguments.state = std::move(held);
  return picked;
}

int Guards::traverse(visitproc visit, void* arg) const {
  for (const nb::handle held : {nb::handle(watched_), nb::handle(anchors_), nb::handle(questions_),
                                nb::handle(snapshot_), nb::handle(difference_)})
    Py_VISIT(held.ptr());
  return 0;
}

}  // namespace kiln::python::guards
