#include <algorithm>

#include "aten/lowering.h"
#include "base/error.h"

namespace kiln::aten {
namespace {

std::vector<std::string> full_names(std::string_view names) {
  std::vector<std::string> result;
  while (!names.empty()) {
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    const auto dots = std::ranges::count(name, '.');
    result.push_back(cat(dots < 2 ? "aten." : "", name, dots == 0 ? ".default" : ""));
  }
  return result;
}

}  // namespace

void Registry::insert(std::string_view names, const Lowering& lowering) {
  for (const std::string& name : full_names(names)) {
    const bool is_new = lowerings_.emplace(name, lowering).second;
    KILN_CHECK(is_new, name, " has two lowerings");
  }
}

void Registry::add(std::string_view names, const std::function<Results(const Args&)>& build) {
  insert(names, {build, false});
}

void Registry::add_view(std::string_view names, const std::function<Results(const Args&)>& build) {
  insert(names, {build, true});
}

void Registry::add_heavy(std::string_view names,
                         const std::function<ir::Node(const Args&)>& describe,
                         bool has_side_results) {
  insert(names, {.describe = describe, .has_side_results = has_side_results});
}

void Registry::add_library(std::string_view names, int live_results) {
  for (std::string& name : full_names(names)) libraries_.emplace(std::move(name), live_results);
}

void Registry::describe(Call& call) const {
  const auto found = libraries_.find(call.name);
  if (found == libraries_.end()) return;
  call.borrows = true;
  if (!call.has_effect) call.live_results = found->second;
}

const Lowering* Registry::find(std::string_view name) const {
  const auto found = lowerings_.find(name);
  return found != lowerings_.end() ? &found->second : nullptr;
}

std::vector<std::string> Registry::names() const {
  std::vector<std::string> result;
  result.reserve(lowerings_.size());
  for (const auto& [name, lowering] : lowerings_) result.push_back(name);
  return result;
}

const Registry& registry() {
  static const Registry all = [] {
    Registry ops;
#define KILN_ADD_FAMILY(family) add_##family(ops);
    KILN_OP_FAMILIES(KILN_ADD_FAMILY)
#undef KILN_ADD_FAMILY
    return ops;
  }();
  return all;
}

}  // namespace kiln::aten
