#include "python/guards/stamps.h"

#include <algorithm>
#include <array>

namespace kiln::python::guards {
namespace {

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

void Stamps::add_field(PyObject* object, int position) {
  is_blind_ |= position == 0;
  words_.push_back({words(object) + position, words(object)[position]});
}

void Stamps::add_type(PyObject* object) {
  add_field(object, offsetof(PyObject, ob_type) / sizeof(intptr_t));
}

void Stamps::add_attributes(PyObject* object, PyObject* dict) {
  // Where the interpreter manages an object's dict, the pointer comes before the object.
  constexpr unsigned long kHasManagedDict = 1 << 4;
  constexpr int kManagedDict = -3;
  const bool is_managed = (PyType_GetFlags(Py_TYPE(object)) & kHasManagedDict) != 0;
  if (is_managed && types_.fields().dict_version != 0 &&
      follow(words(object), kManagedDict) == words(dict))
    return add_field(object, kManagedDict);
  attributes_.emplace_back(object, dict);
}

intptr_t Stamps::version_of(PyObject* dict) const {
  return words(dict)[types_.fields().dict_version];
}

void Stamps::add_dict(PyObject* dict, const std::vector<std::pair<PyObject*, PyObject*>>& items) {
  const auto begin = static_cast<uint32_t>(items_.size());
  for (const auto& [key, value] : items) items_.insert(items_.end(), {key, value});
  dicts_.push_back({{dict, begin, static_cast<uint32_t>(items_.size())}, true, version_of(dict)});
}

void Stamps::add_entry(PyObject* dict, PyObject* key, PyObject* value) {
  add_dict(dict, {{key, value}});
  dicts_.back().is_whole = false;
}

void Stamps::add_list(PyObject* list) {
  const auto begin = static_cast<uint32_t>(items_.size());
  for (Py_ssize_t k = 0; k < PyList_Size(list); ++k) items_.push_back(PyList_GetItem(list, k));
  lists_.push_back({list, begin, static_cast<uint32_t>(items_.size())});
}

void Stamps::add_contents(PyObject* object, PyObject* getter, PyObject* contents) {
  contents_.push_back({object, getter, contents});
}

void Stamps::add_tensor(PyObject* tensor, std::span<const int64_t> tokens) {
  // A view requires grad if its base does.
  const bool is_readable = types_.fields().tensor_impl != 0 &&
                           tokens.size() <= 2 + 2 * Fields::kHighestInlineRank &&
                           nb::handle(tensor).attr("_base").is_none();
  Tensors& group = is_readable ? readable_ : unreadable_;
  group.objects.push_back(tensor);
  group.tokens.insert(group.tokens.end(), tokens.begin(), tokens.end());
}

bool Stamps::has_items(const Dict& dict) const {
  const auto& [object, begin, end] = dict.range;
  if (!dict.is_whole) return PyDict_GetItem(object, items_[begin]) == items_[begin + 1];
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

bool Stamps::have_tokens(const Tensors& tensors) const {
  Tokens now;
  now.reserve(tensors.tokens.size());
  return std::ranges::all_of(tensors.objects,
                             [&](PyObject* t) { return types_.describe(t, now); }) &&
         now == tensors.tokens;
}

bool Stamps::read_tensors() {
  const Fields& fields = types_.fields();
  const size_t count = fields.impl_end - Fields::kImplBegin;
  bool is_current = !tensor_words_.empty();
  tensor_words_.resize(readable_.objects.size() * (count + 2));
  intptr_t* next = tensor_words_.data();
  for (PyObject* tensor : readable_.objects) {
    const intptr_t* impl = follow(words(tensor), fields.tensor_impl);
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
  const auto is_unchanged = [](const Word& word) { return *word.at == word.value; };
  if (is_blind_ || !std::ranges::all_of(words_, is_unchanged)) return false;
  const bool has_versions = types_.fields().dict_version != 0;
  for (Dict& dict : dicts_) {
    const intptr_t version = version_of(dict.range.object);
    if (has_versions && version == dict.version) continue;
    if (!has_items(dict)) return false;
    dict.version = version;
  }
  const auto has_its_dict = [](const auto& pair) {
    return nb::steal(PyObject_GenericGetDict(pair.first, nullptr)).ptr() == pair.second;
  };
  const auto has_its_contents = [](const Contents& own) {
    return is_same(nb::handle(own.getter)(nb::handle(own.object)).ptr(), own.expected);
  };
  if (!read_tensors() && !have_tokens(readable_)) {
    tensor_words_.clear();
    return false;
  }
  return std::ranges::all_of(attributes_, has_its_dict) &&
         std::ranges::all_of(lists_, [&](const Range& list) { return has_items(list); }) &&
         std::ranges::all_of(contents_, has_its_contents) && have_tokens(unreadable_);
}

}  // namespace kiln::python::guards
