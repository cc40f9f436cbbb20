// Why a call cannot be replayed.
#pragma once

#include <stdexcept>
#include <string>

namespace kiln::capture {

inline constexpr int kNone = -1;

class Refusal : public std::runtime_error {
 public:
  explicit Refusal(const std::string& why, int untraced = kNone)
      : std::runtime_error(why), untraced_(untraced) {}
  // The number of the storage of unknown provenance, if that is the reason.
  int untraced() const { return untraced_; }

 private:
  int untraced_;
};

}  // namespace kiln::capture
