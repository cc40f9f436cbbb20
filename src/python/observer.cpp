// Tells Python of each piece of code, and each native function, that one thread runs, but only
// until it has had an answer. A model's call makes a hundred thousand events.
#include "python/observer.h"

#include <unordered_map>
#include <utility>

#include "base/hash.h"
#include "python/call_events.h"
#include "python/collectable.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

enum Answer : uint8_t {
  kAskAgain,
  kKnown,
  kKnownMethod,  // whatever object of that class it is bound to
  kKnownHere,    // at this instruction
  kMuted,        // and so is all that this code calls
};

uint64_t key_of(std::initializer_list<const void*> parts) {
  uint64_t key = 0;
  for (const void* part : parts) key = mix(key, reinterpret_cast<uintptr_t>(part));
  return key;
}

nb::object interned(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }

// A thread has one observer at a time.
thread_local int muted_depth = 0;

class Observer final : public CallListener {
 public:
  Observer(nb::object on_code, nb::object on_native, nb::object on_error)
      : on_code_(std::move(on_code)),
        on_native_(std::move(on_native)),
        on_error_(on_error.is_none() ? nb::object() : std::move(on_error)) {}

  void start(nb::handle self) {
    if (on_code_ && listen(self, *this)) muted_depth = 0;
  }

  // For good. Its callbacks often hold it, so it lets go of them.
  void stop() {
    stop_listening(*this);
    if (undo_) std::exchange(undo_, {})();
    changing_frame_ = on_code_ = on_native_ = on_error_ = {};
  }

  // Makes a change for the native call that the frame is about to make. After `end_change`, it is
  // undone by whatever that frame does next.
  void begin_change(nb::object frame, nb::handle make, nb::object undo) {
    if (undo_) return;
    make();
    changing_frame_ = std::move(frame);
    undo_ = std::move(undo);
    is_undo_due_ = false;
  }
  void end_change() { is_undo_due_ = true; }

  // A debugger's prompt, or another profiler, can keep events away.
  bool sees(nb::handle probe) {
    const int64_t before = entries_;
    probe();
    return entries_ != before;
  }

  void on_entry(nb::handle frame) override {
    ++entries_;
    if (muted_depth > 0) {
      ++muted_depth;
      return;
    }
    const nb::object code = nb::getattr(frame, f_code_);
    const nb::object globals = nb::getattr(frame, f_globals_);
    const uint64_t key = key_of({code.ptr(), globals.ptr()});
    const auto found = answers_.find(key);
    const int answer =
        found != answers_.end() ? found->second : nb::cast<int>(nb::object(on_code_)(frame));
    if (found == answers_.end() && answer != kAskAgain)
      remember(key, answer, nb::make_tuple(code, globals));
    if (answer == kMuted) {
      muted_depth = 1;
    } else if (undo_) {
      undo_if_due(frame.attr("f_back"));
    }
  }

  void on_exit(nb::handle frame) override {
    if (muted_depth == 0) return undo_if_due(frame);
    --muted_depth;
  }

  bool wants_errors() const override { return on_error_.is_valid(); }

  void on_error(nb::handle frame, nb::handle error) override {
    if (on_error_ && muted_depth == 0) nb::object{on_error_}(frame, error);
  }

  bool wants_natives() const override { return muted_depth == 0; }

  void on_native(nb::handle frame, nb::handle function) override {
    undo_if_due(frame);
    const uint64_t own = key_of({function.ptr()});
    if (answers_.contains(own)) return;
    // A method is bound anew for each call.
    PyObject* owner = PyCFunction_GetSelf(function.ptr());
    const uint64_t method =
        mix(key_of({reinterpret_cast<void*>(PyCFunction_GetFunction(function.ptr())),
                    owner != nullptr ? Py_TYPE(owner) : nullptr}),
            PyObject_Hash(nb::getattr(function, name_).ptr()));
    if (answers_.contains(method)) return;
    const nb::object code = nb::getattr(frame, f_code_);
    const nb::object globals = nb::getattr(frame, f_globals_);
    const uint64_t here = mix(key_of({function.ptr(), code.ptr(), globals.ptr()}),
                              nb::cast<int64_t>(nb::getattr(frame, f_lasti_)));
    if (answers_.contains(here)) return;
    const int answer = nb::cast<int>(nb::object(on_native_)(frame, function));
    if (answer == kKnown) remember(own, answer, function);
    // A static method has no owner.
    if (answer == kKnownMethod)
      remember(method, answer, owner != nullptr ? nb::handle(owner).type() : function);
    if (answer == kKnownHere) remember(here, answer, nb::make_tuple(function, code, globals));
  }

  int traverse(visitproc visit, void* arg) const {
    for (const nb::handle held :
         {nb::handle(on_code_), nb::handle(on_native_), nb::handle(on_error_), nb::handle(kept_)})
      Py_VISIT(held.ptr());
    return 0;
  }

 private:
  void undo_if_due(nb::handle frame) {
    if (!undo_ || !is_undo_due_ || !frame.is(changing_frame_)) return;
    changing_frame_ = {};
    std::exchange(undo_, {})();
  }

  // Keys are made of addresses, which must not be given to other objects meanwhile.
  void remember(uint64_t key, int answer, nb::handle subject) {
    answers_[key] = answer;
    kept_.append(subject);
  }

  nb::object on_code_;
  nb::object on_native_;
  nb::object on_error_;
  nb::object f_code_ = interned("f_code");
  nb::object f_globals_ = interned("f_globals");
  nb::object f_lasti_ = interned("f_lasti");
  nb::object name_ = interned("__name__");
  std::unordered_map<uint64_t, int> answers_;
  nb::list kept_;
  nb::object changing_frame_;
  nb::object undo_;
  bool is_undo_due_ = false;
  int64_t entries_ = 0;
};

// Muted code of Kiln's may have to call code that is not its own.
nb::object call_observed(nb::handle function, const nb::args& args, const nb::kwargs& kwargs) {
  const int depth = std::exchange(muted_depth, 0);
  PyObject* result = PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr());
  muted_depth = depth;
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace

void bind_observer(nb::module_& module) {
  module.def("call_observed", call_observed);
  nb::class_<Observer> observer(module, "Observer", collectable<Observer>());
  observer
      .def(nb::init<nb::object, nb::object, nb::object>(), nb::arg(), nb::arg(), nb::arg().none())
      .def("start", [](nb::pointer_and_handle<Observer> self) { self.p->start(self.h); })
      .def("stop", &Observer::stop)
      .def("begin_change", &Observer::begin_change)
      .def("end_change", &Observer::end_change)
      .def("sees", &Observer::sees);
  observer.attr("ASK_AGAIN") = int{kAskAgain};
  observer.attr("KNOWN") = int{kKnown};
  observer.attr("KNOWN_METHOD") = int{kKnownMethod};
  observer.attr("KNOWN_HERE") = int{kKnownHere};
  observer.attr("MUTED") = int{kMuted};
}

}  // namespace kiln::python
