#include "python/guards/dict_versions.h"

#include <dlfcn.h>

#include <deque>
#include <unordered_map>
#include <vector>

namespace kiln::python::guards {

#if PY_VERSION_HEX < 0x030C0000

const intptr_t* dict_version(PyObject* dict) {
  return reinterpret_cast<const intptr_t*>(&reinterpret_cast<PyDictObject*>(dict)->ma_version_tag);
}

#else

namespace {

constexpr int kDeallocated = 5;  // PyDict_EVENT_DEALLOCATED

// The counts lie side by side, since a check reads thousands of them.
class Versions {
 public:
  const intptr_t* of(PyObject* dict) {
    intptr_t*& count = by_dict_[dict];
    if (count != nullptr) return count;
    if (unused_.empty()) return count = &counts_.emplace_back();
    count = unused_.back();
    unused_.pop_back();
    return count;
  }

  void note(PyObject* dict, bool is_gone) {
    const auto found = by_dict_.find(dict);
    if (found == by_dict_.end()) return;
    ++*found->second;
    if (!is_gone) return;
    unused_.push_back(found->second);
    by_dict_.erase(found);
  }

 private:
  std::unordered_map<PyObject*, intptr_t*> by_dict_;
  std::deque<intptr_t> counts_;
  std::vector<intptr_t*> unused_;
};

// A watcher's callback takes no context. The GIL protects this, and it outlives the interpreter.
Versions& versions() {
  static auto& all = *new Versions;
  return all;
}

int count_write(int event, PyObject* dict, PyObject* /*key*/, PyObject* /*value*/) {
  versions().note(dict, event == kDeallocated);
  return 0;
}

// Watchers are outside the stable ABI, so they are looked up by name.
class Watcher {
 public:
  Watcher() : watch_(reinterpret_cast<decltype(watch_)>(dlsym(RTLD_DEFAULT, "PyDict_Watch"))) {
    using Add = int (*)(decltype(&count_write));
    const auto add = reinterpret_cast<Add>(dlsym(RTLD_DEFAULT, "PyDict_AddWatcher"));
    if (add != nullptr && watch_ != nullptr) id_ = add(count_write);
    PyErr_Clear();
  }

  bool watch(PyObject* dict) const { return id_ >= 0 && watch_(id_, dict) == 0; }

 private:
  int (*watch_)(int, PyObject*);
  int id_ = -1;
};

}  // namespace

const intptr_t* dict_version(PyObject* dict) {
  static const Watcher watcher;
  return watcher.watch(dict) ? versions().of(dict) : nullptr;
}

#endif

}  // namespace kiln::python::guards
