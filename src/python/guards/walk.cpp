#include "python/guards/walk.h"

#include <bit>
#include <utility>

#include "base/hash.h"
#include "capture/trace.h"

namespace kiln::python::guards {
namespace {

// No address is this small.
enum Tag : uint8_t { kAbsent, kSeenBefore, kEnd, kRoot, kUnusual };

constexpr size_t kDeepest = 400;
constexpr Py_ssize_t kHidden = -1;
constexpr size_t kFewObjects = 16;

int64_t address(const void* object) { return reinterpret_cast<intptr_t>(object); }

bool is_in(PyObject* set, PyObject* key) { return set != nullptr && PySet_Contains(set, key) == 1; }

}  // namespace

Walk::Walk(Types& types, const Reads& reads, const Tokens* expected)
    : types_(types), reads_(reads), kept_(nb::list()), expected_(expected), stamps_(types) {
  if (reads.names) keep(reads.names);
  if (reads.whole_ids) keep(reads.whole_ids);
}

int Walk::traverse(visitproc visit, void* arg) const {
  for (const nb::handle held : {nb::handle(objects), nb::handle(anchors), nb::handle(roots),
                                nb::handle(difference), nb::handle(kept_)})
    Py_VISIT(held.ptr());
  return 0;
}

nb::object Walk::dict_of(PyObject* object) {
  nb::object dict = nb::steal(PyObject_GenericGetDict(object, nullptr));
  if (!dict) throw nb::python_error();
  return dict;
}

nb::list Walk::keys_to(int path) const {
  nb::list keys;
  for (; path != kStart; path = keys_[path].parent) {
    const Key& key = keys_[path];
    if (key.index == kHidden) continue;
    keys.append(nb::make_tuple(key.name != nullptr ? nb::borrow(key.name) : nb::int_(key.index),
                               key.is_attribute));
  }
  keys.reverse();
  return keys;
}

void Walk::emit(int64_t token, bool shapes_family) {
  if (expected_ != nullptr &&
      (tokens_.size() >= expected_->size() || (*expected_)[tokens_.size()] != token)) {
    expected_ = nullptr;
    difference = keys_to(path_);
  }
  tokens_.push_back(token);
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
  if (const auto* known = reads_.whole_positions) {
    is_whole_.push_back(objects.size() < known->size() && (*known)[objects.size()]);
  } else if (reads_.whole_ids) {
    is_whole_.push_back(PySet_Contains(reads_.whole_ids.ptr(), nb::int_(address(object)).ptr()) ==
                        1);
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
  if (rule.form == Form::kModule && !reads_.names) {
    roots.append(nb::handle(object));
    return emit(kRoot);
  }
  if (rule.is_reported && stamps_)
    on_reported(object, path_ != kStart && keys_[path_].is_attribute ? keys_[path_].name : nullptr);
  if (!rule.is_value && !is_first_visit(object)) return;
  rule.by_identity ? emit_identity(object) : emit(address(type));
  // What such an object holds is state, even where it is an argument.
  if (rule.by_identity && !reads_.names) return;
  if (rule.has_python_class && reads_.names) {
    stamps_->add_field(object, offsetof(PyObject, ob_type) / sizeof(intptr_t), path_);
    if (auto* own = reinterpret_cast<PyObject*>(type); position_of(own) < 0) visit(own);
  }
  if (rule.form == Form::kClass) {
    if (!types_.is_written_in_python(object)) return;
    visit_bases(object);
  }
  visit_inside(object, rule);
  if (rule.has_attributes) visit_attributes(object, rule);
  if (rule.form == Form::kWeakReference && reads_.weak_references_come_last) {
    weak_references_.emplace_back(object, path_);
    return;
  }
  if (rule.contents != nullptr && (!rule.contents_are_order || PyDict_Size(object) > 1))
    visit_contents(object, rule.contents, rule);
}

void Walk::finish() {
  for (size_t k = 0; k < weak_references_.size();
       ++k) {  // NOLINT(modernize-loop-convert): it grows
    const auto [reference, path] = weak_references_[k];
    const Rule& rule = types_.rule(Py_TYPE(reference));
    const size_t known = objects.size();
    path_ = path;
    visit_contents(reference, rule.contents, rule);
    const nb::object referent = nb::handle(reference)();
    holds_weak_referent |= std::cmp_greater_equal(position_of(referent.ptr()), known);
  }
  path_ = kStart;
  expected_ = nullptr;
}

void Walk::visit_attributes(PyObject* object, const Rule& rule) {
  // A model has thousands of ordered dicts. Asking for their attributes would make as many more.
  if (rule.form == Form::kDict && rule.dict_word > 0 && words(object)[rule.dict_word] == 0) {
    if (stamps_) stamps_->add_field(object, rule.dict_word, path_);
    return emit(kEnd);
  }
  const nb::object dict = dict_of(object);
  // A class's dict is never replaced, and a tensor's or a function's only by unpickling.
  if (stamps_ && rule.form != Form::kFunction && rule.form != Form::kTensor &&
      rule.form != Form::kClass)
    stamps_->add_attributes(object, dict.ptr(), path_);
  visit_dict(keep(dict), object);
}

void Walk::visit_contents(PyObject* object, PyObject* getter, const Rule& rule) {
  const nb::object contents = nb::handle(getter)(nb::handle(object));
  if (stamps_ && !rule.is_value) {
    PyObject* source = rule.changes_with != nullptr
                           ? keep(nb::handle(rule.changes_with)(nb::handle(object)))
                           : nullptr;
    stamps_->add_contents(object, getter, contents.ptr(), rule.fields, source, path_);
  }
  // Their positions would mean nothing to the user.
  for (const nb::handle item : nb::borrow<nb::tuple>(keep(contents)))
    visit_child(item.ptr(), {nullptr, kHidden});
  emit(kEnd);
}

void Walk::visit_child(PyObject* child, Key key) {
  if (depth_ == kDeepest) throw capture::Refusal("its Python state is nested too deeply");
  const nb::object alive = nb::borrow(child);
  key.parent = path_;
  if (stamps_) {
    path_ = static_cast<int>(keys_.size());
    keys_.push_back(key);
  }
  ++depth_;
  child != nullptr ? visit(child) : emit(kAbsent);
  --depth_;
  path_ = key.parent;
}

void Walk::visit_inside(PyObject* object, const Rule& rule) {
  switch (rule.form) {
    case Form::kTuple:
    case Form::kList:
      return visit_sequence(object, rule.form == Form::kList);
    case Form::kDict:
      return visit_dict(object, nullptr);
    case Form::kTensor:
      return visit_tensor(object, rule);
    case Form::kFunction:
      return visit_function(object);
    case Form::kCell: {
      const nb::object content = nb::getattr(object, "cell_contents", nb::handle());
      if (stamps_) stamps_->add_cell(object, content.ptr(), path_);
      return content ? visit(keep(content)) : emit(kAbsent);
    }
    default:
      return;
  }
}

void Walk::visit_sequence(PyObject* sequence, bool is_list) {
  if (is_list && stamps_) stamps_->add_list(sequence, path_);
  for (Py_ssize_t k = 0; k < (is_list ? PyList_Size : PyTuple_Size)(sequence); ++k)
    visit_child(is_list ? keep(PyList_GetItem(sequence, k)) : PyTuple_GetItem(sequence, k),
                {nullptr, k});
  emit(kEnd);
}

bool Walk::is_read(PyObject* owner, PyObject* name) {
  if (is_in(types_.rule(Py_TYPE(owner)).skipped, name)) return false;
  return !reads_.names || is_in(reads_.names.ptr(), name) || is_whole_[position_of(owner)];
}

// `owner` is set if these are its attributes.
void Walk::visit_dict(PyObject* dict, PyObject* owner) {
  if (!stamps_ && PyDict_Size(dict) == 0) return emit(kEnd);
  PyObject* skipped = owner != nullptr ? types_.rule(Py_TYPE(owner)).skipped : nullptr;
  const bool reads_all = owner == nullptr || !reads_.names || is_whole_[position_of(owner)];
  Items items;
  std::vector<nb::object> alive;
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  while (PyDict_Next(dict, &position, &key, &value) != 0) {
    const bool is_skipped = is_in(skipped, key);
    const bool counts = !is_skipped && (reads_all || is_in(reads_.names.ptr(), key));
    items.emplace_back(keep(key), counts ? keep(value) : nullptr);
    if (!counts && !is_skipped) on_unread(key, dict);
    if (!stamps_) alive.insert(alive.end(), {nb::borrow(key), nb::borrow(value)});
  }
  if (stamps_) stamps_->add_dict(dict, items, owner, path_);
  for (const auto& [name, item] : items) {
    if (item == nullptr) continue;
    visit_child(name, {name, 0, owner != nullptr});
    visit_child(item, {name, 0, owner != nullptr});
  }
  emit(kEnd);
}

void Walk::visit_tensor(PyObject* tensor, const Rule& rule) {
  Tokens own;
  own.reserve(16);
  // Only an argument is asked for its sign, since state keeps its identity from call to call.
  if (!types_.describe(tensor, own) ||
      (!stamps_ && nb::handle(tensor).attr("is_neg")().is(Py_True))) {
    has_unusual_tensor = true;
    emit(kUnusual);
    return visit_contents(tensor, types_.unusual_facts(), rule);
  }
  for (size_t k = 0; k < own.size(); ++k) emit(own[k], k == 0);
  if (stamps_) stamps_->add_tensor(tensor, own, path_);
}

void Walk::visit_function(PyObject* function) {
  const nb::object code = nb::getattr(function, "__code__");
  emit_identity(code.ptr());
  emit_identity(nb::getattr(function, "__globals__").ptr());
  visit_value(keep(nb::getattr(function, "__name__")));
  if (stamps_) {
    for (const int field : types_.fields().function) stamps_->add_field(function, field, path_);
  }
  is_read(function, code.ptr()) ? visit_closure_and_defaults(function)
                                : on_unread(code.ptr(), function);
}

void Walk::visit_closure_and_defaults(PyObject* function) {
  for (const char* name : {"__defaults__", "__kwdefaults__"})
    visit(keep(nb::getattr(function, name)));
  const nb::object cells = nb::getattr(function, "__closure__");
  if (cells.is_none()) return;
  const nb::object names = nb::getattr(nb::getattr(function, "__code__"), "co_freevars");
  keep(names);
  for (Py_ssize_t k = 0; k < PyTuple_Size(cells.ptr()); ++k)
    visit_child(PyTuple_GetItem(cells.ptr(), k), {PyTuple_GetItem(names.ptr(), k), 0, true});
}

void Walk::visit_bases(PyObject* type) {
  const int field = types_.fields().class_order;
  stamps_->add_field(type, field, path_);
  // The attribute could be a metaclass's own.
  auto* order = reinterpret_cast<PyObject*>(words(type)[field]);  // NOLINT(*-int-to-ptr)
  for (const nb::handle base : nb::borrow<nb::tuple>(keep(order))) {
    position_of(base.ptr()) < 0 && types_.is_written_in_python(base.ptr())
        ? visit(base.ptr())
        : emit(address(base.ptr()));
  }
}

void Walk::visit_entry(PyObject* dict, PyObject* name, bool is_opened) {
  PyObject* value = PyDict_GetItem(dict, name);
  stamps_->add_entry(keep(dict), keep(name), value != nullptr ? keep(value) : nullptr, path_);
  if (is_opened || value == nullptr) return visit_child(value, {name, 0, true});
  emit_identity(value);
}

// Equal values are, if what they hold is the very same.
bool Walk::are_alike(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (a == nullptr || b == nullptr || Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyTuple_Check(a) && types_.rule(Py_TYPE(a)).is_value) {
    bool alike = PyTuple_Size(a) == PyTuple_Size(b);
    for (Py_ssize_t k = 0; alike && k < PyTuple_Size(a); ++k)
      alike = are_alike(PyTuple_GetItem(a, k), PyTuple_GetItem(b, k));
    return alike;
  }
  Walk first(types_);
  Walk second(types_);
  if (first.visit_value(a) && second.visit_value(b)) return first.tokens_ == second.tokens_;
  const Rule& rule = types_.rule(Py_TYPE(a));
  const nb::handle contents(rule.contents);
  return rule.is_value && contents &&
         are_alike(contents(nb::handle(a)).ptr(), contents(nb::handle(b)).ptr());
}

nb::list Walk::changes(nb::handle absent) {
  nb::list all;
  for (const auto& [path, container, key, old] :
       stamps_->changes({[&](PyObject* a, PyObject* b) { return are_alike(a, b); },
                         [&](PyObject* owner, PyObject* name) { return is_read(owner, name); }})) {
    nb::list keys = keys_to(path);
    if (key) keys.append(nb::make_tuple(key, false));
    all.append(nb::make_tuple(keys, container ? container : nb::handle(Py_None),
                              key ? nb::handle(key) : absent, old ? nb::handle(old) : absent));
  }
  return all;
}

}  // namespace kiln::python::guards
