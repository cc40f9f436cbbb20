// The calls that the interpreter makes on this thread, heard beside any profiler or debugger.
#pragma once

#include <nanobind/nanobind.h>

namespace kiln::python {

class CallListener {
 public:
  CallListener() = default;
  CallListener(const CallListener&) = delete;
  CallListener& operator=(const CallListener&) = delete;
  virtual ~CallListener() = default;

  // A frame starts or resumes, and it returns, yields or unwinds.
  virtual void on_entry(nanobind::handle frame) = 0;
  virtual void on_exit(nanobind::handle frame) = 0;
  // Each frame that an exception passes through, if it wants to know.
  virtual bool wants_errors() const = 0;
  virtual void on_error(nanobind::handle frame, nanobind::handle error) = 0;
  virtual bool wants_natives() const = 0;
  // The frame is about to call a builtin function, or a bound builtin method.
  virtual void on_native(nanobind::handle frame, nanobind::handle function) = 0;
};

// Replaces this thread's listener, and keeps `owner` alive meanwhile. Returns false if it is that
// one already.
bool listen(nanobind::handle owner, CallListener& listener);
// On every thread.
void stop_listening(const CallListener& listener);

}  // namespace kiln::python
