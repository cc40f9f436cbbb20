// Errors say whose fault they are: the caller's input, the machine's set-up, or Kiln's.
#pragma once

#include <stdexcept>

#include "base/text.h"

namespace kiln {

enum class Fault : unsigned char {
  kInput,        // an argument or its data
  kIndex,        // an index out of range
  kEnvironment,  // a missing or failing library, driver or file
  kCannotBuild,  // the same, where it keeps kernels from being built or loaded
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

// Runs a part of building kernels, which whatever the machine lacks then counts against.
template <typename Body>
auto while_building(const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    if (error.fault() != Fault::kEnvironment) throw;
    throw Error(Fault::kCannotBuild, error.what());
  }
}

}  // namespace kiln

// Checks an invariant. The message's parts are evaluated only on failure.
#define KILN_CHECK(condition, ...) \
  ((condition) ? void() : ::kiln::fail(::kiln::Fault::kInternal, __VA_ARGS__))
