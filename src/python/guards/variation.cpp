#include "python/guards/variation.h"

#include <nanobind/stl/vector.h>

#include "base/hash.h"

namespace kiln::python::guards {
namespace {

constexpr size_t kMostTokens = 64;

uint64_t address(const void* object) { return reinterpret_cast<uintptr_t>(object); }

// Hashing any other key could run the user's code.
uint64_t hash_of(PyObject* key) {
  return PyUnicode_CheckExact(key) || PyLong_CheckExact(key) ? PyObject_Hash(key) : address(key);
}

uint64_t hash_of(const Walk::Key& key) {
  return key.name != nullptr ? hash_of(key.name) : key.index;
}

// A class's attribute must be set through the class.
nb::handle holder_of(const Walk& walk, const Walk::Key& key) {
  for (const nb::handle object : key.is_attribute ? walk.objects : nb::list()) {
    if (PyType_Check(object.ptr()) &&
        nb::steal(PyObject_GenericGetDict(object.ptr(), nullptr)).is(key.holder))
      return object;
  }
  return key.holder;
}

// The holders and keys that `slot_of` stands for, the outermost first.
nb::list chain_to(const Walk& walk, int path) {
  nb::list chain;
  if (slot_of(walk, path) == 0) return chain;
  for (bool goes_on = true; goes_on; path = walk.key(path).parent) {
    const Walk::Key& key = walk.key(path);
    chain.append(nb::make_tuple(holder_of(walk, key),
                                key.name != nullptr ? nb::borrow(key.name) : nb::int_(key.index)));
    goes_on = PyTuple_Check(key.holder);
  }
  chain.reverse();
  return chain;
}

}  // namespace

uint64_t slot_of(PyObject* holder, PyObject* key) { return mix(address(holder), hash_of(key)); }

uint64_t slot_of(const Walk& walk, int path) {
  if (path == Walk::kStart || walk.key(path).holder == nullptr) return 0;
  const Walk::Key& key = walk.key(path);
  if (!PyTuple_Check(key.holder)) return mix(address(key.holder), hash_of(key));
  const uint64_t outer = slot_of(walk, key.parent);
  return outer != 0 ? mix(outer, key.index) : 0;
}

void History::note(const Walk& walk, nb::list* found, bool wants_all) {
  std::vector<uint64_t> paths(walk.key_count());
  for (int k = 0; k < std::ssize(paths); ++k) {
    const Walk::Key& key = walk.key(k);
    // Zero would stay zero under the index 0, and then `x[0][k]` would pass for `x[k]`.
    paths[k] = mix(key.parent != Walk::kStart ? paths[key.parent] : ~key.root, hash_of(key));
  }
  std::unordered_map<PyObject*, const Seen*> tensors;
  for (const auto& [path, value, begin, count] : walk.spots) {
    if (path == Walk::kStart || count > kMostTokens) continue;
    const Seen* known = tensors.contains(value) ? tensors[value] : nullptr;
    if (known == nullptr && count != 0) {
      const auto tokens = std::span(walk.tokens()).subspan(begin, count);
      Seen& seen = seen_[mix(mix(paths[path], address(Py_TYPE(value))), count)];
      if (seen.first.empty()) seen.first.assign(tokens.begin(), tokens.end());
      for (size_t k = 0; k < count; ++k)
        seen.varying |= static_cast<uint64_t>(tokens[k] != seen.first[k]) << k;
      known = &seen;
      if (count > 1) tensors[value] = known;
    }
    const bool is_wanted = wants_all || count == 0 || known->varying != 0;
    if (found == nullptr || !is_wanted) continue;
    found->append(nb::make_tuple(nb::handle(value), slot_of(walk, path), chain_to(walk, path),
                                 known != nullptr ? known->varying : 0,
                                 known != nullptr ? known->first : Tokens()));
  }
}

Openings::Openings(const Walk& arguments, const Walk& state, const nb::list& loose,
                   const std::unordered_set<uint64_t>& written) {
  if (loose.empty() && written.empty()) return;
  std::unordered_map<uint64_t, size_t> starts;
  for (const nb::handle pair : loose) {
    starts[nb::cast<uint64_t>(pair[0])] = recorded_.size();
    for (const nb::handle token : pair[1]) recorded_.push_back(nb::cast<int64_t>(token));
  }
  std::unordered_set<size_t> met;
  for (const bool is_state : {false, true}) {
    const Walk& walk = is_state ? state : arguments;
    Marks& marks = is_state ? state_ : arguments_;
    marks.resize(walk.tokens().size());
    for (const auto& [path, value, begin, count] : walk.spots) {
      const auto start = starts.find(count == 1 ? slot_of(walk, path) : address(value));
      if (start != starts.end() || written.contains(slot_of(walk, path)))
        marks[walk.key(path).first_token] |= kVolatile;
      if (start == starts.end() || count == 0) continue;
      const bool is_first = met.insert(start->second).second;
      for (size_t k = 0; k < count; ++k) {
        marks[begin + k] |= kOpen;
        sources_.push_back({is_state, begin + k, start->second + k, is_first});
      }
    }
  }
}

bool Openings::admits(const Tokens& arguments, const Tokens& expected) const {
  if (arguments_.empty() || arguments.size() != expected.size()) return arguments == expected;
  for (size_t k = 0; k < expected.size(); ++k) {
    if (arguments[k] != expected[k] && (arguments_[k] & kOpen) == 0) return false;
  }
  return true;
}

bool Openings::gather(const Tokens& arguments, const Tokens& state, Tokens& values) const {
  values = recorded_;
  for (const auto& [is_in_state, token, value, is_first] : sources_) {
    const int64_t now = (is_in_state ? state : arguments)[token];
    if (!is_first && values[value] != now) return false;
    values[value] = now;
  }
  return true;
}

}  // namespace kiln::python::guards
