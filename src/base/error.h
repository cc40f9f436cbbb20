// Errors say whose fault they are: the caller's input, the machine's set-up, or Kiln's.
#pragma once

#include <stdexcept>

#include "base/text.h"

namespace kiln {

enum class Fault : unsigned char {
  kInput,        // an argument or its data
  kIndex,        // an index out of range
  kEnvironment,  // a missing or failing compiler, library or driver
  kInternal,     // a bug in Kiln
};

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

template <typename... Parts>
[[noreturn]] [[gnu::cold]] void fail(Fault fault, const Parts&... parts) {
  throw Error(fault, cat(fault == Fault::kInternal ? "internal error in Kiln: " : "", parts...));
}

}  // namespace kiln

// Checks an invariant. The message's parts are evaluated only on failure.
#define KILN_CHECK(condition, ...) \
  ((condition) ? void() : ::kiln::fail(::kiln::Fault::kInternal, __VA_ARGS__))
