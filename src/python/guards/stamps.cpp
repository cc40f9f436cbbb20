#include "python/guards/stamps.h"

#include <algorithm>
#include <array>

#include "python/cells.h"
#include "python/guards/dict_versions.h"

namespace kiln::python::guards {
namespace {

constexpr int kNoPath = -1;

// A getter makes its numbers and bytes anew on each call.
bool is_same(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyTuple_CheckExact(a)) {
    const Py_ssize_t size = PyTuple_Size(a);
    bool same = size == PyTuple_Size(b);
    for (Py_ssize_t k = 0; same && k < size; ++k)
      same = is_same(PyTuple_GetItem(a, k), PyTuple_GetItem(b, k));
    return same;
  }
  const bool compares = PyLong_CheckExact(a) || PyBytes_CheckExact(a) || PyUnicode_CheckExact(a);
  return compares && PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

}  // namespace

void Stamps::add_field(PyObject* object, int position, int path) {
  words_.push_back({words(object) + position, words(object)[position]});
  word_paths_.push_back(path);
}

void Stamps::add_attributes(PyObject* object, PyObject* dict, int dict_word, int path) {
  if (dict_word > 0 && follow(words(object), dict_word) == words(dict))
    return add_field(object, dict_word, path);
  // Where the interpreter manages an object's dict, the pointer comes before the object.
  constexpr unsigned long kHasManagedDict = 1 << 4;
  constexpr int kManagedDict = -3;
  const bool is_managed = (PyType_GetFlags(Py_TYPE(object)) & kHasManagedDict) != 0;
  if (is_managed && follow(words(object), kManagedDict) == words(dict))
    return add_field(object, kManagedDict, path);
  attributes_.push_back({object, dict, path});
}

void Stamps::add_cell(PyObject* cell, PyObject* content, int path) {
  add_field(cell, types_.fields().cell_content, kNoPath);
  cells_.push_back({cell, content, path});
}

Stamps::Word Stamps::version_of(PyObject* dict) const {
  const intptr_t* at =
      dict != nullptr && types_.fields().has_dict_versions ? dict_version(dict) : nullptr;
  return {at, at != nullptr ? *at : 0};
}

void Stamps::add_dict(PyObject* dict, const Items& items, PyObject* owner, int path) {
  const auto begin = static_cast<uint32_t>(items_.size());
  for (const auto& [key, value] : items) items_.insert(items_.end(), {key, value});
  dicts_.push_back({{dict, begin, static_cast<uint32_t>(items_.size()), path}, owner, false});
  dict_versions_.push_back(version_of(dict));
}

void Stamps::add_entry(PyObject* dict, PyObject* key, PyObject* value, PyObject* owner, int path) {
  add_dict(dict, {{key, value}}, owner, path);
  dicts_.back().is_one_entry = true;
}

void Stamps::add_list(PyObject* list, const std::vector<PyObject*>& items, int path) {
  const auto begin = static_cast<uint32_t>(items_.size());
  items_.insert(items_.end(), items.begin(), items.end());
  lists_.push_back({list, begin, static_cast<uint32_t>(items_.size()), path});
}

void Stamps::add_contents(PyObject* object, PyObject* getter, PyObject* contents,
                          std::span<const int> fields, PyObject* source, int path) {
  for (const int field : fields) add_field(object, field, kNoPath);
  const bool is_empty_set = PySet_CheckExact(object) && PySet_Size(object) == 0;
  auto& group = is_empty_set ? empty_sets_ : fields.empty() ? contents_ : contents_of_fields_;
  group.push_back({{object, contents, path}, getter, version_of(source)});
}

void Stamps::add_tensor(PyObject* tensor, std::span<const int64_t> tokens, int path) {
  // A view requires grad if its base does.
  const bool is_readable = types_.fields().tensor_impl != 0 &&
                           tokens.size() <= 2 + 2 * Fields::kHighestInlineRank &&
                           types_.ask(tensor, nb::str("_base")).is_none();
  (is_readable ? readable_ : unreadable_).push_back({tensor, {tokens.begin(), tokens.end()}, path});
}

bool Stamps::has_items(const Dict& dict) const {
  const auto& [object, begin, end, path] = dict.range;
  if (dict.is_one_entry) return PyDict_GetItem(object, items_[begin]) == items_[begin + 1];
  if (PyDict_Size(object) * 2 != end - begin) return false;
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (uint32_t k = begin; k < end && PyDict_Next(object, &position, &key, &value) != 0; k += 2) {
    if (key != items_[k] || (value != items_[k + 1] && items_[k + 1] != nullptr)) return false;
  }
  return true;
}

bool Stamps::has_items(const Range& list) const {
  if (PyList_Size(list.object) != list.end - list.begin) return false;
  for (uint32_t k = list.begin; k < list.end; ++k) {
    if (PyList_GetItem(list.object, k - list.begin) != items_[k]) return false;
  }
  return true;
}

bool Stamps::have_tokens(std::span<const Tensor> tensors) const {
  Tokens now;
  return std::ranges::all_of(tensors, [&](const Tensor& tensor) {
    now.clear();
    return types_.describe(tensor.object, now) && now == tensor.tokens;
  });
}

bool Stamps::read_tensors() {
  const Fields& fields = types_.fields();
  const size_t count = fields.impl_end - Fields::kImplBegin;
  bool is_current = !tensor_words_.empty();
  tensor_words_.resize(readable_.size() * (count + 2));
  intptr_t* next = tensor_words_.data();
  for (const Tensor& tensor : readable_) {
    const intptr_t* impl = follow(words(tensor.object), fields.tensor_impl);
    const intptr_t* autograd = follow(impl, fields.impl_autograd);
    const std::array<intptr_t, 2> tracking{
        autograd != nullptr ? autograd[fields.autograd_flags] : 0,
        autograd != nullptr ? autograd[fields.autograd_grad_fn] : 0};
    for (const auto part :
         {std::span(impl + Fields::kImplBegin, count), std::span<const intptr_t>(tracking)}) {
      is_current = is_current && std::equal(part.begin(), part.end(), next);
      if (!is_current) std::ranges::copy(part, next);
      next += part.size();
    }
  }
  return is_current;
}

bool Stamps::hold() {
  if (!std::ranges::all_of(words_, &Word::holds)) return false;
  const auto holds_unless_written = [](Word& version, const auto& is_as_before) {
    if (version.holds()) return true;
    const intptr_t now = version.at != nullptr ? *version.at : 0;
    if (!is_as_before()) return false;
    version.value = now;
    return true;
  };
  const auto has_its_contents = [&](Contents& own) {
    return holds_unless_written(own.version, [&] {
      return is_same(nb::handle(own.getter)(nb::handle(own.held.object)).ptr(), own.held.held);
    });
  };
  const auto has_its_dict = [](const Held& own) {
    return nb::steal(PyObject_GenericGetDict(own.object, nullptr)).ptr() == own.held;
  };
  for (size_t k = 0; k < dict_versions_.size(); ++k) {
    if (!holds_unless_written(dict_versions_[k], [&] { return has_items(dicts_[k]); }))
      return false;
  }
  if (!read_tensors() && !have_tokens(readable_)) {
    tensor_words_.clear();
    return false;
  }
  const auto is_empty = [](const Contents& set) { return PySet_Size(set.held.object) == 0; };
  return std::ranges::all_of(attributes_, has_its_dict) &&
         std::ranges::all_of(empty_sets_, is_empty) &&
         std::ranges::all_of(lists_, [&](const Range& list) { return has_items(list); }) &&
         std::ranges::all_of(contents_, has_its_contents) && have_tokens(unreadable_);
}

void Stamps::find_changes(const Dict& dict, const Judge& judge, std::vector<Change>& found) const {
  if (has_items(dict)) return;
  const auto& [object, begin, end, path] = dict.range;
  const size_t earlier = found.size();
  const nb::set old_keys;
  nb::list old_order;
  for (uint32_t k = begin; k < end; k += 2) {
    PyObject* old = items_[k + 1];
    PySet_Add(old_keys.ptr(), items_[k]);
    old_order.append(nb::handle(items_[k]));
    if (old == nullptr && !dict.is_one_entry) continue;
    if (!judge.are_alike(old, PyDict_GetItem(object, items_[k])))
      found.push_back({path, object, nb::borrow(items_[k]), nb::borrow(old), dict.owner});
  }
  if (dict.is_one_entry) return;
  const nb::object keys = nb::steal(PyDict_Keys(object));
  for (const nb::handle key : keys) {
    if (!old_keys.contains(key) && (dict.owner == nullptr || judge.is_read(dict.owner, key.ptr())))
      found.push_back({path, object, nb::borrow(key), {}, dict.owner});
  }
  if (found.size() == earlier && dict.owner == nullptr && !keys.equal(old_order))
    found.push_back({path});
}

void Stamps::find_changes(const Range& list, const Judge& judge, std::vector<Change>& found) const {
  if (has_items(list)) return;
  nb::list old;
  for (uint32_t k = list.begin; k < list.end; ++k) old.append(nb::handle(items_[k]));
  const nb::object before = nb::steal(PyList_AsTuple(old.ptr()));
  const nb::object now = nb::steal(PyList_AsTuple(list.object));
  if (!judge.are_alike(before.ptr(), now.ptr())) found.push_back({list.path, list.object, {}, old});
}

std::vector<Change> Stamps::changes(const Judge& judge) const {
  std::vector<Change> found;
  for (size_t k = 0; k < dicts_.size(); ++k) {
    if (!dict_versions_[k].holds()) find_changes(dicts_[k], judge, found);
  }
  for (const Range& list : lists_) find_changes(list, judge, found);
  for (const auto& [cell, old, path] : cells_) {
    if (!judge.are_alike(old, content_of_cell(cell).ptr()))
      found.push_back({path, cell, {}, nb::borrow(old)});
  }
  for (size_t k = 0; k < words_.size(); ++k) {
    if (word_paths_[k] != kNoPath && !words_[k].holds()) found.push_back({word_paths_[k]});
  }
  for (const auto& [object, dict, path] : attributes_) {
    if (nb::steal(PyObject_GenericGetDict(object, nullptr)).ptr() != dict) found.push_back({path});
  }
  for (const auto* group : {&contents_, &contents_of_fields_, &empty_sets_}) {
    for (const auto& [own, getter, version] : *group) {
      if (!judge.are_alike(own.held, nb::handle(getter)(nb::handle(own.object)).ptr()))
        found.push_back({own.path, own.object, nb::ellipsis(), nb::borrow(own.held)});
    }
  }
  for (const auto* group : {&readable_, &unreadable_}) {
    for (const Tensor& tensor : *group) {
      if (!have_tokens({&tensor, 1})) found.push_back({tensor.path, tensor.object});
    }
  }
  return found;
}

}  // namespace kiln::python::guards
