#include "runtime/ranking.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"

namespace kiln {
namespace {

struct Entry {
  int64_t key;
  int64_t position;

  bool operator<(const Entry& other) const { return key < other.key; }
};

// Gives an integer that compares as the number does, so that one sort serves every type.
int64_t key_of(double number) {
  constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();
  if (std::isnan(number)) return kLargest;
  const int64_t size = std::bit_cast<int64_t>(number) & kLargest;
  return number < 0 ? -size : size;
}

int64_t key_at(const TensorInfo& keys, int64_t at) {
  if (keys.dtype == DType::kI64) return static_cast<const int64_t*>(keys.data)[at];
  return key_of(keys.dtype == DType::kF32 ? static_cast<const float*>(keys.data)[at]
                                          : static_cast<const double*>(keys.data)[at]);
}

void bring_first_forward(std::vector<Entry>& row, int64_t count, bool sorts_them) {
  // Eager keeps a heap where it wants at most one of so many.
  constexpr int64_t kHeapShare = 64;
  if (count * kHeapShare <= std::ssize(row))
    return std::partial_sort(row.begin(), row.begin() + count, row.end());
  const auto last = row.begin() + (count - 1);
  std::nth_element(row.begin(), last, row.end());
  if (sorts_them) std::sort(row.begin(), last);
}

void arrange(std::vector<Entry>& row, int64_t count, Ranking ranking) {
  if (ranking == Ranking::kFirst || ranking == Ranking::kFirstInAnyOrder)
    return bring_first_forward(row, count, ranking == Ranking::kFirst);
  const bool is_by_radix =
      ranking == Ranking::kUnstableUnlessLong && std::ssize(row) >= kShortestRadixSort;
  if (ranking == Ranking::kStable || is_by_radix) return std::stable_sort(row.begin(), row.end());
  std::sort(row.begin(), row.end());
}

bool is_contiguous_matrix(const TensorInfo& tensor) {
  if (tensor.sizes.size() != 2 || !tensor.device.is_host()) return false;
  return span_bytes(tensor) == tensor.sizes[0] * tensor.sizes[1] * bytes_of(tensor.dtype);
}

}  // namespace

void RankedRows::check() const {
  const bool has_keys =
      keys.dtype == DType::kF32 || keys.dtype == DType::kF64 || keys.dtype == DType::kI64;
  KILN_CHECK(has_keys && positions.dtype == DType::kI64 && is_contiguous_matrix(keys) &&
                 is_contiguous_matrix(positions) && keys.sizes[0] == positions.sizes[0],
             "a sort has operands that it cannot take");
  if (positions.sizes[1] > keys.sizes[1]) fail(Fault::kInput, "selected index k out of range");
}

void RankedRows::rank(int64_t begin, int64_t end) const {
  const int64_t length = keys.sizes[1];
  const int64_t count = positions.sizes[1];
  if (count == 0) return;
  std::vector<Entry> entries(length);
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t k = 0; k < length; ++k) {
      const int64_t key = key_at(keys, row * length + k);
      entries[k] = {descends ? ~key : key, k};
    }
    arrange(entries, count, ranking);
    for (int64_t k = 0; k < count; ++k)
      static_cast<int64_t*>(positions.data)[row * count + k] = entries[k].position;
  }
}

std::optional<Ranking> ranking_that_gives(std::vector<int64_t> keys,
                                          const std::vector<int64_t>& positions) {
  const std::array<int64_t, 2> sizes{1, std::ssize(keys)};
  std::vector<int64_t> own(keys.size());
  for (const Ranking ranking : {Ranking::kStable, Ranking::kUnstable}) {
    const RankedRows rows{.keys = {.data = keys.data(), .dtype = DType::kI64, .sizes = sizes},
                          .positions = {.data = own.data(), .dtype = DType::kI64, .sizes = sizes},
                          .ranking = ranking};
    rows.rank(0, 1);
    if (own == positions) return ranking;
  }
  return std::nullopt;
}

}  // namespace kiln
