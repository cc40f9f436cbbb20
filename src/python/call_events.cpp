#include "python/call_events.h"

#include <array>
#include <unordered_map>
#include <utility>

#include "capture/trace.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

struct Listening {
  CallListener* listener;
  nb::object owner;
};

// By thread. The interpreter's hooks take no context of ours, and the GIL protects this.
std::unordered_map<PyThreadState*, Listening>& listeners() {
  static auto& all = *new std::unordered_map<PyThreadState*, Listening>;
  return all;
}

// Returns false, with Python's error set, if the listener throws.
template <typename Event>
bool tell(const Event& event) {
  const auto found = listeners().find(PyThreadState_Get());
  if (found == listeners().end()) return true;
  // The listener may stop itself, and so lose its last reference.
  const Listening alive = found->second;
  try {
    event(*alive.listener);
    return true;
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return false;
}

#if PY_VERSION_HEX < 0x030C0000

// There is one profiling hook, so this one passes each event on to the one that it displaced.
thread_local Py_tracefunc displaced = nullptr;

void update_hooks();

int on_profile_event(PyObject* profiler, PyFrameObject* frame, int what, PyObject* argument) {
  if (displaced != nullptr && displaced(profiler, frame, what, argument) != 0) return -1;
  const nb::handle own(reinterpret_cast<PyObject*>(frame));
  const auto event = [&](CallListener& listener) {
    if (what == PyTrace_CALL) listener.on_entry(own);
    if (what == PyTrace_RETURN) listener.on_exit(own);
    if (what == PyTrace_C_CALL && listener.wants_natives() && PyCFunction_Check(argument))
      listener.on_native(own, argument);
  };
  // Another thread may have stopped this one's listener.
  if (!listeners().contains(PyThreadState_Get())) update_hooks();
  return tell(event) ? 0 : -1;
}

// Only the tracing hook is told which exception is raised.
thread_local Py_tracefunc displaced_tracer = nullptr;

int on_trace_event(PyObject* tracer, PyFrameObject* frame, int what, PyObject* argument) {
  if (displaced_tracer != nullptr && displaced_tracer(tracer, frame, what, argument) != 0)
    return -1;
  const auto event = [&](CallListener& listener) {
    listener.on_error(reinterpret_cast<PyObject*>(frame), PyTuple_GetItem(argument, 1));
  };
  return what != PyTrace_EXCEPTION || tell(event) ? 0 : -1;
}

void update_tracing(PyThreadState* thread, bool is_wanted) {
  if (is_wanted == (thread->c_tracefunc == on_trace_event)) return;
  if (is_wanted) displaced_tracer = thread->c_tracefunc;
  const nb::object tracer = nb::borrow(thread->c_traceobj);
  PyEval_SetTrace(is_wanted ? on_trace_event : displaced_tracer, tracer.ptr());
}

void update_hooks() {
  PyThreadState* thread = PyThreadState_Get();
  const bool is_wanted = listeners().contains(thread);
  update_tracing(thread, is_wanted && listeners()[thread].listener->wants_errors());
  if (is_wanted == (thread->c_profilefunc == on_profile_event)) return;
  if (is_wanted) displaced = thread->c_profilefunc;
  const nb::object profiler = nb::borrow(thread->c_profileobj);
  PyEval_SetProfile(is_wanted ? on_profile_event : displaced, profiler.ptr());
}

#else

nb::handle running_frame() { return reinterpret_cast<PyObject*>(PyEval_GetFrame()); }

PyObject* answer(bool is_fine) { return is_fine ? Py_NewRef(Py_None) : nullptr; }

PyObject* on_entry(PyObject* /*self*/, PyObject* const* /*arguments*/, Py_ssize_t /*count*/) {
  return answer(tell([](CallListener& listener) { listener.on_entry(running_frame()); }));
}

PyObject* on_exit(PyObject* /*self*/, PyObject* const* /*arguments*/, Py_ssize_t /*count*/) {
  return answer(tell([](CallListener& listener) { listener.on_exit(running_frame()); }));
}

// Its arguments are the code, the offset and the exception.
PyObject* on_raise(PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t /*count*/) {
  return answer(
      tell([&](CallListener& listener) { listener.on_error(running_frame(), arguments[2]); }));
}

// The builtin that a call leads straight to, as the profiling hook of older releases gives it.
nb::object builtin_behind(nb::handle callee, nb::handle first_argument) {
  if (PyCFunction_Check(callee.ptr())) return nb::borrow(callee);
  if (Py_TYPE(callee.ptr()) == &PyMethodDescr_Type) {
    const auto bind =
        reinterpret_cast<descrgetfunc>(PyType_GetSlot(&PyMethodDescr_Type, Py_tp_descr_get));
    nb::object bound =
        nb::steal(bind(callee.ptr(), first_argument.ptr(), first_argument.type().ptr()));
    if (!bound) PyErr_Clear();
    return bound;
  }
  // pybind11's methods are builtins inside bound methods.
  static const nb::handle method_type =
      nb::object(nb::module_::import_("types").attr("MethodType"));
  return callee.type().is(method_type)
             ? builtin_behind(callee.attr("__func__"), callee.attr("__self__"))
             : nb::object();
}

// Its arguments are the code, the offset, the callee and that one's first argument.
PyObject* on_call(PyObject* /*self*/, PyObject* const* arguments, Py_ssize_t /*count*/) {
  return answer(tell([&](CallListener& listener) {
    if (!listener.wants_natives()) return;
    if (const nb::object function = builtin_behind(arguments[2], arguments[3]))
      listener.on_native(running_frame(), function);
  }));
}

// Kiln's place in sys.monitoring. It gets events while any thread listens, under the GIL.
class Tool {
 public:
  Tool() : monitoring_(nb::module_::import_("sys").attr("monitoring")) {
    // The others are by convention those of debuggers, coverage, profilers and optimizers.
    for (const int id : {4, 3}) {
      if (id_ < 0 && monitoring_.attr("get_tool")(id).is_none()) id_ = id;
    }
    if (id_ < 0) throw capture::Refusal("other tools have taken every place in sys.monitoring");
    monitoring_.attr("use_tool_id")(id_, "kiln");
    for (PyMethodDef& callback : callbacks_) {
      const nb::object event = monitoring_.attr("events").attr(callback.ml_name);
      monitoring_.attr("register_callback")(id_, event,
                                            nb::steal(PyCFunction_New(&callback, nullptr)));
      events_ |= nb::cast<int>(event);
    }
  }

  void turn(bool is_on) const { monitoring_.attr("set_events")(id_, is_on ? events_ : 0); }

 private:
  static PyMethodDef callback(const char* event, decltype(&on_call) function) {
    return {event, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(function)), METH_FASTCALL};
  }

  nb::object monitoring_;
  std::array<PyMethodDef, 8> callbacks_{
      callback("PY_START", on_entry), callback("PY_RESUME", on_entry),
      callback("PY_THROW", on_entry), callback("PY_RETURN", on_exit),
      callback("PY_YIELD", on_exit),  callback("PY_UNWIND", on_exit),
      callback("CALL", on_call),      callback("RAISE", on_raise)};
  int id_ = -1;
  int events_ = 0;
};

void update_hooks() {
  static const Tool& tool = *new Tool;
  tool.turn(!listeners().empty());
}

#endif

}  // namespace

bool listen(nb::handle owner, CallListener& listener) {
  PyThreadState* thread = PyThreadState_Get();
  const Listening earlier = std::exchange(listeners()[thread], {&listener, nb::borrow(owner)});
  if (earlier.listener == &listener) return false;
  try {
    update_hooks();
  } catch (...) {
    listeners().erase(thread);
    throw;
  }
  return true;
}

void stop_listening(const CallListener& listener) {
  const auto is_it = [&](const auto& entry) { return entry.second.listener == &listener; };
  if (std::erase_if(listeners(), is_it) != 0) update_hooks();
}

}  // namespace kiln::python
