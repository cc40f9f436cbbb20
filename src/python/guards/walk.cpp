#include "python/guards/walk.h"

#include <bit>

#include "base/hash.h"
#include "capture/trace.h"

namespace kiln::python::guards {
namespace {

// No address is this small.
enum Tag : uint8_t { kAbsent, kSeenBefore, kEnd, kRoot, kUnusual };

constexpr size_t kDeepest = 400;
constexpr size_t kFewObjects = 16;
// In tokens, or in cache lines of an array.
constexpr size_t kHeavy = 20'000;

int64_t address(const void* object) { return reinterpret_cast<intptr_t>(object); }

nb::object dict_of(PyObject* object) {
  nb::object dict = nb::steal(PyObject_GenericGetDict(object, nullptr));
  if (!dict) throw nb::python_error();
  return dict;
}

}  // namespace

Walk::Walk(Types& types, nb::handle ignored, const Tokens* expected)
    : heavy_names(nb::set()),
      types_(types),
      ignored_(ignored),
      expected_(expected),
      stamps_(types),
      kept_(nb::list()) {}

int Walk::traverse(visitproc visit, void* arg) const {
  for (const nb::handle held : {nb::handle(objects), nb::handle(anchors), nb::handle(roots),
                                nb::handle(difference), nb::handle(kept_)})
    Py_VISIT(held.ptr());
  return 0;
}

void Walk::emit(int64_t token, bool shapes_family) {
  if (expected_ != nullptr &&
      (tokens_.size() >= expected_->size() || (*expected_)[tokens_.size()] != token)) {
    expected_ = nullptr;
    nb::list keys;
    for (const auto& [name, index, is_attribute] : path_)
      keys.append(
          nb::make_tuple(name != nullptr ? nb::borrow(name) : nb::int_(index), is_attribute));
    difference = std::move(keys);
  }
  tokens_.push_back(token);
  ++weight_;
  if (shapes_family) family_ = mix(family_, token);
}

void Walk::emit_identity(PyObject* object) {
  emit(address(object));
  anchors.append(nb::handle(object));
}

// Stamps compare addresses, which must not be given to other objects meanwhile.
PyObject* Walk::keep(nb::handle object) {
  if (stamps_) nb::borrow<nb::list>(kept_).append(object);
  return object.ptr();
}

int Walk::position_of(PyObject* object) const {
  if (!positions_.empty()) {
    const auto found = positions_.find(object);
    return found != positions_.end() ? found->second : -1;
  }
  for (int k = static_cast<int>(objects.size()); k-- > 0;) {
    if (PyList_GetItem(objects.ptr(), k) == object) return k;
  }
  return -1;
}

bool Walk::is_first_visit(PyObject* object) {
  if (const int position = position_of(object); position >= 0) {
    emit(kSeenBefore);
    emit(position);
    return false;
  }
  objects.append(nb::handle(object));
  const size_t count = objects.size();
  for (size_t k = positions_.size(); count > kFewObjects && k < count; ++k)
    positions_.emplace(objects[k].ptr(), k);
  return true;
}

bool Walk::visit_value(PyObject* object) {
  if (object == Py_None || object == Py_True || object == Py_False) {
    emit(address(object));
    return true;
  }
  const bool is_text = PyUnicode_CheckExact(object);
  int64_t value = 0;
  if (PyFloat_CheckExact(object)) {
    value = std::bit_cast<int64_t>(PyFloat_AsDouble(object));
  } else if (PyLong_CheckExact(object)) {
    int overflow = 0;
    value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow != 0) {
      emit(overflow);
      value = PyObject_Hash(nb::steal(PyNumber_ToBase(object, 16)).ptr());
    }
  } else if (is_text || PyBytes_CheckExact(object)) {
    value = PyObject_Hash(object);
    if (!is_text) weight_ += PyBytes_Size(object) / 64;
  } else {
    return false;
  }
  emit(address(Py_TYPE(object)));
  emit(value, is_text);
  return true;
}

void Walk::visit(PyObject* object) {
  if (visit_value(object)) return;
  PyTypeObject* type = Py_TYPE(object);
  const Rule& rule = types_.rule(type);
  if (rule.form == Form::kModule && !stamps_) {
    roots.append(nb::handle(object));
    return emit(kRoot);
  }
  if (!rule.is_value && !is_first_visit(object)) return;
  rule.by_identity ? emit_identity(object) : emit(address(type));
  visit_inside(object, rule.form);
  if (rule.has_attributes) {
    const nb::object dict = dict_of(object);
    if (stamps_ && rule.form != Form::kFunction && rule.form != Form::kTensor) {
      stamps_->add_type(object);
      stamps_->add_attributes(object, dict.ptr());
    }
    visit_dict(keep(dict), &rule);
  }
  // What else a dict holds is the order of its keys.
  if (rule.contents == nullptr || (rule.form == Form::kDict && PyDict_Size(object) < 2)) return;
  const nb::object contents = nb::handle(rule.contents)(nb::handle(object));
  if (stamps_ && !rule.is_value) {
    if (rule.fields.empty()) stamps_->add_contents(object, rule.contents, contents.ptr());
    for (const int field : rule.fields) stamps_->add_field(object, field);
  }
  visit_sequence(keep(contents), false);
}

void Walk::visit_child(PyObject* child, Key key) {
  if (path_.size() == kDeepest) throw capture::Refusal("its Python state is nested too deeply");
  const nb::object alive = nb::borrow(child);
  path_.push_back(key);
  visit(child);
  path_.pop_back();
}

void Walk::visit_inside(PyObject* object, Form form) {
  switch (form) {
    case Form::kTuple:
    case Form::kList:
      return visit_sequence(object, form == Form::kList);
    case Form::kDict:
      return visit_dict(object, nullptr);
    case Form::kTensor:
      return visit_tensor(object);
    case Form::kFunction:
      return visit_function(object);
    case Form::kCell: {
      if (stamps_) stamps_->add_field(object, types_.fields().cell_content);
      const nb::object content = nb::getattr(object, "cell_contents", nb::handle());
      return content ? visit(keep(content)) : emit(kAbsent);
    }
    default:
      return;
  }
}

void Walk::visit_sequence(PyObject* sequence, bool is_list) {
  if (is_list && stamps_) stamps_->add_list(sequence);
  for (Py_ssize_t k = 0; k < (is_list ? PyList_Size : PyTuple_Size)(sequence); ++k)
    visit_child(is_list ? keep(PyList_GetItem(sequence, k)) : PyTuple_GetItem(sequence, k),
                {nullptr, k});
  emit(kEnd);
}

bool Walk::is_ignored(PyObject* name, const Rule* owner) const {
  const auto is_in = [&](PyObject* set) {
    return set != nullptr && PySet_Contains(set, name) == 1;
  };
  return is_in(ignored_.ptr()) || (owner != nullptr && is_in(owner->skipped));
}

// `owner` is set if these are an object's attributes.
void Walk::visit_dict(PyObject* dict, const Rule* owner) {
  if (!stamps_ && PyDict_Size(dict) == 0) return emit(kEnd);
  std::vector<std::pair<PyObject*, PyObject*>> items;
  std::vector<nb::object> alive;
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  while (PyDict_Next(dict, &position, &key, &value) != 0) {
    const bool is_skipped = owner != nullptr && is_ignored(key, owner);
    items.emplace_back(keep(key), is_skipped ? nullptr : keep(value));
    if (!stamps_) alive.insert(alive.end(), {nb::borrow(key), nb::borrow(value)});
  }
  if (stamps_) stamps_->add_dict(dict, items);
  for (const auto& [name, item] : items) {
    if (item == nullptr) continue;
    const size_t before = weight_;
    visit_child(name, {name, 0, owner != nullptr});
    visit_child(item, {name, 0, owner != nullptr});
    if (owner != nullptr && stamps_ && weight_ - before > kHeavy)
      PySet_Add(heavy_names.ptr(), name);
  }
  emit(kEnd);
}

void Walk::visit_tensor(PyObject* tensor) {
  Tokens own;
  own.reserve(16);
  // Only an argument is asked for its sign, since state keeps its identity from call to call.
  if (!types_.describe(tensor, own) ||
      (!stamps_ && nb::handle(tensor).attr("is_neg")().is(Py_True))) {
    has_unusual_tensor = true;
    return emit(kUnusual);
  }
  for (size_t k = 0; k < own.size(); ++k) emit(own[k], k == 0);
  if (stamps_) stamps_->add_tensor(tensor, own);
}

void Walk::visit_function(PyObject* function) {
  for (const char* name : {"__code__", "__globals__"})
    emit_identity(nb::getattr(function, name).ptr());
  for (const char* name : {"__defaults__", "__kwdefaults__", "__closure__"}) {
    const nb::str key(name);
    visit_child(keep(nb::getattr(function, key)), {key.ptr(), 0, false});
  }
  if (!stamps_) return;
  const Fields& fields = types_.fields();
  for (const int field :
       {fields.function_code, fields.function_defaults, fields.function_keyword_defaults})
    stamps_->add_field(function, field);
}

void Walk::visit_entry(PyObject* dict, PyObject* name) {
  PyObject* value = PyDict_GetItem(dict, name);
  stamps_->add_entry(dict, name, value != nullptr ? keep(value) : nullptr);
  path_.push_back({name, 0, false});
  value != nullptr ? visit(value) : emit(kAbsent);
  path_.pop_back();
}

void Walk::visit_class(PyObject* type) {
  const nb::object dict = dict_of(type);
  std::vector<std::pair<PyObject*, PyObject*>> items;
  for (const auto& [name, value] : nb::borrow<nb::dict>(dict)) {
    const bool is_skipped = is_ignored(name.ptr(), nullptr);
    items.emplace_back(keep(name), is_skipped ? nullptr : keep(value));
    if (is_skipped) continue;
    path_.push_back({name.ptr(), 0, true});
    visit_value(name.ptr());
    if (!visit_value(value.ptr())) emit_identity(value.ptr());
    path_.pop_back();
  }
  stamps_->add_dict(keep(dict), items);
  emit(kEnd);
}

}  // namespace kiln::python::guards
