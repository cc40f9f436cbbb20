// A walk that grows while a call runs, as its code shows what it can read. Each object is seen
// before any code can have changed it, so at the end the walk knows what the call has changed.
#pragma once

#include "python/guards/walk.h"

namespace kiln::python::guards {

class Survey final : public Walk {
 public:
  // It adds to both sets: see Reads.
  Survey(Types& types, const nb::set& names, const nb::set& whole_ids);

  // Names of attributes, or code that is about to run.
  void read(const nb::iterable& keys);
  void read_whole(nb::handle object);
  // Whether a function with this code has been reached, before the code was read.
  bool has_function_of(nb::handle code) const { return unread_keys_.contains(code); }
  using Walk::keys_to;
  int traverse(visitproc visit, void* arg) const override;

  // For each arrival at an object whose rule asks for it: the object, the name of the attribute or
  // variable that holds it or else None, and the number of its path.
  nb::list reports;
  // By id: what each stand-in stands for; and the objects that have stand-ins, each with whether it
  // has been reached in a place where none is.
  nb::dict originals;
  nb::dict replaced;

 private:
  struct Unread {
    PyObject* holder;
    PyObject* owner;
    int path;
  };

  void on_unread(PyObject* key, PyObject* holder, PyObject* owner) override;
  PyObject* original_of(PyObject* object) override;
  PyObject* items_for(PyObject* tuple) override;
  void on_reported(PyObject* object, PyObject* name) override;
  void visit_late(PyObject* key, const Unread& unread);

  // For each tuple that holds something with a stand-in, the tuple that has taken its place.
  std::unordered_map<PyObject*, PyObject*> rebuilt_tuples_;
  nb::dict unread_keys_;  // to positions in `unread_`
  std::vector<std::vector<Unread>> unread_;
  std::unordered_map<PyObject*, int> holder_paths_;
};

}  // namespace kiln::python::guards
