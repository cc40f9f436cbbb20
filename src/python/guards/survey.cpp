#include "python/guards/survey.h"

#include <utility>

namespace kiln::python::guards {

Survey::Survey(Types& types, const nb::set& names, const nb::set& whole_ids)
    : Walk(types, {names, whole_ids}, nullptr) {}

void Survey::on_unread(PyObject* key, PyObject* holder, PyObject* owner) {
  PyObject* known = PyDict_GetItem(unread_keys_.ptr(), key);
  if (known == nullptr) {
    unread_keys_[key] = unread_.size();
    unread_.emplace_back();
  }
  (known != nullptr ? unread_[PyLong_AsSize_t(known)] : unread_.back())
      .push_back({holder, owner, path_});
  holder_paths_.try_emplace(holder, path_);
}

PyObject* Survey::original_of(PyObject* object) {
  if (originals.empty()) return object;
  const nb::int_ id(reinterpret_cast<intptr_t>(object));
  if (replaced.contains(id)) replaced[id] = true;
  PyObject* original = PyDict_GetItem(originals.ptr(), id.ptr());
  if (PyTuple_Check(object) && original != nullptr) rebuilt_tuples_[original] = object;
  if (PyTuple_Check(object) && original == nullptr) {
    // The walk may go on with a rebuilt tuple, so what this one leads to is noted now.
    for (const nb::handle item : nb::borrow<nb::tuple>(object)) original_of(item.ptr());
  }
  return original != nullptr ? original : object;
}

// The original's own items would all count as reached past their stand-ins.
PyObject* Survey::items_for(PyObject* tuple) {
  const auto found = rebuilt_tuples_.find(tuple);
  return found != rebuilt_tuples_.end() ? found->second : tuple;
}

void Survey::on_reported(PyObject* object, PyObject* name) {
  reports.append(
      nb::make_tuple(nb::handle(object), nb::handle(name != nullptr ? name : Py_None), path_));
}

void Survey::visit_late(PyObject* key, const Unread& unread) {
  path_ = unread.path;
  PyDict_Check(unread.holder) ? visit_entry(unread.holder, key, true, unread.owner)
                              : visit_closure_and_defaults(unread.holder);
  path_ = kStart;
}

void Survey::read(const nb::iterable& keys) {
  for (const nb::handle key : keys) {
    if (PySet_Add(reads_.names.ptr(), key.ptr()) != 0) throw nb::python_error();
    PyObject* known = PyDict_GetItem(unread_keys_.ptr(), key.ptr());
    if (known == nullptr) continue;
    for (const Unread& unread : std::exchange(unread_[PyLong_AsSize_t(known)], {}))
      visit_late(key.ptr(), unread);
  }
}

void Survey::read_whole(nb::handle object) {
  const int position = position_of(object.ptr());
  // One that has not been reached is the call's own, and its id may soon be another's.
  if (position < 0 || is_whole_[position]) return;
  is_whole_[position] = true;
  nb::borrow<nb::set>(reads_.whole_ids).add(reinterpret_cast<intptr_t>(object.ptr()));
  if (!types_.rule(Py_TYPE(object.ptr())).has_attributes) return;
  if (const auto found = holder_paths_.find(object.ptr()); found != holder_paths_.end())
    visit_late(nullptr, {object.ptr(), object.ptr(), found->second});
  const nb::object dict = dict_of(object.ptr());
  const auto found = holder_paths_.find(dict.ptr());
  if (found == holder_paths_.end()) return;
  const Unread unread{dict.ptr(), object.ptr(), found->second};
  for (const nb::handle key : nb::steal(PyDict_Keys(dict.ptr()))) {
    if (PySet_Contains(reads_.names.ptr(), key.ptr()) != 1 && is_read(object.ptr(), key.ptr()))
      visit_late(key.ptr(), unread);
  }
}

int Survey::traverse(visitproc visit, void* arg) const {
  Py_VISIT(reports.ptr());
  Py_VISIT(originals.ptr());
  return Walk::traverse(visit, arg);
}

}  // namespace kiln::python::guards
