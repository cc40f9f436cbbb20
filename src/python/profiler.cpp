// A function for sys.setprofile that tells Python of each piece of code, and each native callable,
// only until it has had an answer. A model's call makes a hundred thousand events.
#include "python/profiler.h"

#include <unordered_map>

#include "base/hash.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

enum Answer : uint8_t {
  kAskAgain,
  kKnown,
  kMuted,  // and so is all that this code calls
};

class Profiler {
 public:
  Profiler(nb::object code_callback, nb::object native_callback, nb::object replaced)
      : on_code(std::move(code_callback)),
        previous(std::move(replaced)),
        on_native_(std::move(native_callback)) {}

  void operator()(nb::handle frame, nb::handle event, nb::handle argument) {
    // The events are call, return, c_call, c_return and c_exception.
    const Py_ssize_t length = PyUnicode_GetLength(event.ptr());
    const bool is_call = length == 4;
    if (length > 6) return;
    const bool is_return = PyUnicode_ReadChar(event.ptr(), 0) == 'r';
    if (muted_depth_ > 0) {
      muted_depth_ += is_call ? 1 : (is_return ? -1 : 0);
    } else if (is_call) {
      enter(frame);
    } else if (!is_return) {
      call_native(argument);
    }
  }

  nb::object on_code;
  nb::object previous;

 private:
  void enter(nb::handle frame) {
    const nb::object code = nb::getattr(frame, f_code_);
    const nb::object globals = nb::getattr(frame, f_globals_);
    const uint64_t key = mix(mix(0, reinterpret_cast<uintptr_t>(code.ptr())),
                             reinterpret_cast<uintptr_t>(globals.ptr()));
    if (ask(key, on_code, frame, code) == kMuted) muted_depth_ = 1;
  }

  // A method is bound anew for each call, and pybind11's functions share one entry point.
  void call_native(nb::handle function) {
    const nb::object name = nb::getattr(function, name_);
    const auto entry = reinterpret_cast<uintptr_t>(PyCFunction_GetFunction(function.ptr()));
    PyErr_Clear();
    ask(mix(mix(1, entry), PyObject_Hash(name.ptr())), on_native_, function, name);
  }

  int ask(uint64_t key, nb::handle callback, nb::handle subject, nb::object keep) {
    if (const auto found = answers_.find(key); found != answers_.end()) return found->second.first;
    const int answer = nb::cast<int>(callback(subject));
    if (answer != kAskAgain) answers_[key] = {answer, std::move(keep)};
    return answer;
  }

  nb::object on_native_;
  nb::object f_code_ = nb::steal(PyUnicode_InternFromString("f_code"));
  nb::object f_globals_ = nb::steal(PyUnicode_InternFromString("f_globals"));
  nb::object name_ = nb::steal(PyUnicode_InternFromString("__name__"));
  std::unordered_map<uint64_t, std::pair<int, nb::object>> answers_;
  int muted_depth_ = 0;
};

}  // namespace

void bind_profiler(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Profiler> profiler(module, "Profiler");
  profiler
      .def(nb::init<nb::object, nb::object, nb::object>(), "on_code"_a, "on_native"_a,
           "previous"_a.none())
      .def(
          "__call__",
          [](nb::pointer_and_handle<Profiler> self, nb::handle frame, nb::handle event,
             nb::handle argument) {
            // A callback may remove this profiler, and with it the last reference.
            const nb::object alive = nb::borrow(self.h);
            (*self.p)(frame, event, argument);
          },
          "frame"_a, "event"_a, "argument"_a.none())
      .def_ro("on_code", &Profiler::on_code)
      .def_ro("previous", &Profiler::previous);
  profiler.attr("ASK_AGAIN") = int{kAskAgain};
  profiler.attr("KNOWN") = int{kKnown};
  profiler.attr("MUTED") = int{kMuted};
}

}  // namespace kiln::python
