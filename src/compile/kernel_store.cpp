#include "compile/kernel_store.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <unordered_set>

#include "cpu/generate.h"
#include "cuda/generate.h"

namespace kiln {
namespace {

// Starting a compiler costs about as much as this many bytes of kernels.
constexpr size_t kSmallestUnit = 4000;

// Kernels of one family can share a unit.
std::string family_of(const KernelStore::Request& request) {
  return request.target.is_gpu ? cat("sm", request.target.architecture)
                               : cat("lanes", request.source->width);
}

size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

struct Pending {
  const KernelStore::Request* request;
  const std::string* key;
  std::string name;
  size_t unit = 0;

  size_t size() const { return request->source->definition.size(); }
};

// Deals a family's kernels, largest first, to whichever of its units is the smallest so far.
void deal(std::vector<Pending>& family, std::vector<Unit>& units) {
  size_t total = 0;
  for (const Pending& kernel : family) total += kernel.size();
  const size_t count =
      std::clamp<size_t>(total / kSmallestUnit, 1, std::min(usable_cores(), family.size()));
  const auto& [example, target] = *family[0].request;
  const size_t first = units.size();
  units.resize(first + count,
               {target, target.is_gpu ? cuda::prelude() : cpu::prelude(example->width)});
  std::ranges::stable_sort(family, std::greater(), &Pending::size);
  for (Pending& kernel : family) {
    const auto own = std::span(units).subspan(first);
    const auto unit =
        std::ranges::min_element(own, {}, [](const Unit& u) { return u.source.size(); });
    const kernel::Source& source = *kernel.request->source;
    unit->source += (target.is_gpu ? cuda::function : cpu::function)(kernel.name, source);
    unit->kernels.emplace_back(kernel.name, source.width);
    kernel.unit = first + (unit - own.begin());
  }
}

std::vector<std::shared_ptr<Binary>> build(const std::vector<Unit>& units,
                                           const KernelStore::Toolchain& toolchain) {
  std::vector<std::shared_ptr<Binary>> binaries(units.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t k = next++; k < units.size(); k = next++) {
      binaries[k] = std::make_shared<Binary>(toolchain(units[k]));
    }
  };
  std::vector<std::future<void>> helpers;
  for (size_t k = 1; k < std::min(usable_cores(), units.size()); ++k) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (auto& helper : helpers) helper.get();
  return binaries;
}

}  // namespace

KernelStore::Outcome KernelStore::get(const std::vector<Request>& requests,
                                      const std::function<void(const Unit&)>& inspect) {
  Outcome outcome;
  std::unordered_set<std::string> distinct;
  std::vector<const std::string*> keys;
  std::map<std::string, std::vector<Pending>> families;
  std::unique_lock lock(mutex_);
  for (const Request& request : requests) {
    const std::string family = family_of(request);
    const auto [key, is_new] =
        distinct.insert(cat(family, ' ', request.source->width, request.source->definition));
    keys.push_back(&*key);
    if (!is_new) continue;
    const bool is_known = known_.contains(*key);
    ++(is_known ? outcome.reused : outcome.compiled);
    if (is_known) continue;
    const std::string name =
        cat("kiln_", request.source->kind, '_', known_.size() + outcome.compiled);
    families[family].push_back({&request, &*key, name});
  }
  lock.unlock();

  std::vector<Unit> units;
  for (auto& [name, family] : families) deal(family, units);
  for (const Unit& unit : units) inspect(unit);
  const auto binaries = build(units, toolchain_);

  lock.lock();
  for (const auto& [name, family] : families) {
    for (const Pending& kernel : family)
      known_.try_emplace(*kernel.key, binaries[kernel.unit], kernel.name);
  }
  for (const std::string* key : keys) outcome.kernels.push_back(known_.at(*key));
  return outcome;
}

}  // namespace kiln
