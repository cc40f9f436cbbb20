#include "python/guards/dict_versions.h"

#include <dlfcn.h>

#include <unordered_map>

namespace kiln::python::guards {

#if PY_VERSION_HEX < 0x030C0000

const intptr_t* dict_version(PyObject* dict) {
  return reinterpret_cast<const intptr_t*>(&reinterpret_cast<PyDictObject*>(dict)->ma_version_tag);
}

#else

namespace {

constexpr int kDeallocated = 5;  // PyDict_EVENT_DEALLOCATED

// A watcher's callback takes no context. The GIL protects this, and it outlives the interpreter.
std::unordered_map<PyObject*, intptr_t>& versions() {
  static auto& all = *new std::unordered_map<PyObject*, intptr_t>;
  return all;
}

int count_write(int event, PyObject* dict, PyObject* /*key*/, PyObject* /*value*/) {
  if (event == kDeallocated) {
    versions().erase(dict);
  } else if (const auto found = versions().find(dict); found != versions().end()) {
    ++found->second;
  }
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
  return watcher.watch(dict) ? &versions()[dict] : nullptr;
}

#endif

}  // namespace kiln::python::guards
