#include "python/guards/walk.h"

#include <bit>
#include <utility>

#include "base/hash.h"
#include "capture/trace.h"
#include "python/cells.h"

namespace kiln::python::guards {
namespace {

// No address is this small.
enum Tag : uint8_t { kAbsent, kSeenBefore, kEnd, kRoot, kUnusual, kLog };

constexpr size_t kDeepest = 400;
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
  for (const VolatileSlot& slot : volatile_slots_) Py_VISIT(slot.value.ptr());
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
    if (key.is_hidden) continue;
    keys.append(nb::make_tuple(key.name != nullptr ? nb::borrow(key.name) : nb::int_(key.index),
                               key.is_attribute));
  }
  keys.reverse();
  return keys;
}

void Walk::emit(int64_t token, bool shapes_family) {
  const size_t next = tokens_.size();
  if (expected_ != nullptr &&
      (next >= expected_->size() ||
       ((*expected_)[next] != token &&
        (reads_.marks == nullptr || ((*reads_.marks)[next] & kOpen) == 0)))) {
    expected_ = nullptr;
    difference = keys_to(path_);
  }
  tokens_.push_back(token);
  if (shapes_family) family_ = mix(family_, token);
}

void Walk::emit_identity(PyObject* object, bool shapes_family) {
  emit(address(object), shapes_family);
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
    for (VolatileSlot& slot : volatile_slots_) slot.is_shared |= slot.position == position;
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

PyObject* Walk::as_found(nb::handle old, PyObject* holder, PyObject* present) {
  PyObject* found = old ? PyDict_GetItem(old.ptr(), nb::int_(address(holder)).ptr()) : nullptr;
  return found != nullptr ? found : present;
}

// Of the last `count` tokens.
void Walk::note_spot(PyObject* value, size_t count) {
  if (reads_.notes_spots) spots.push_back({path_, value, tokens_.size() - count, count});
}

std::optional<int64_t> Walk::number_token(PyObject* object) {
  if (PyFloat_CheckExact(object)) return std::bit_cast<int64_t>(PyFloat_AsDouble(object));
  if (!PyLong_CheckExact(object)) return std::nullopt;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0 ? std::optional(value) : std::nullopt;
}

bool Walk::visit_value(PyObject* object) {
  if (object == Py_None || object == Py_True || object == Py_False) {
    emit(address(object));
    return true;
  }
  const bool is_text = PyUnicode_CheckExact(object);
  if (const auto number = number_token(object)) {
    emit(address(Py_TYPE(object)));
    if (object == volatile_value_) volatile_slots_.back().token = tokens_.size();
    emit(*number, false);
    note_spot(object, 1);
  } else if (PyLong_CheckExact(object)) {
    emit(kUnusual);
    emit(PyObject_Hash(nb::steal(PyNumber_ToBase(object, 16)).ptr()), false);
  } else if (is_text || PyBytes_CheckExact(object)) {
    emit(address(Py_TYPE(object)));
    emit(PyObject_Hash(object), is_text);
  } else {
    return false;
  }
  return true;
}

void Walk::visit_arguments(PyObject* given, PyObject* named) {
  visit_sequence(given, PyList_Check(given));
  if (PyDict_Size(named) != 0) visit_dict(named, nullptr);
}

void Walk::visit_root(PyObject* object, uint64_t root) {
  root_ = root;
  visit(original_of(object));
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
  const bool is_log =
      !types_.logs.empty() && types_.logs.contains(object) && !rule.has_attributes &&
      (rule.form == Form::kList || rule.contents != nullptr) && !rule.is_value && !rule.by_identity;
  const bool is_cache = rule.form == Form::kPlain && rule.is_reported && rule.has_attributes;
  if (is_log || is_cache) note_spot(object, 0);
  if (!rule.is_value && !is_first_visit(object)) {
    if (rule.form == Form::kTensor) note_spot(object, 0);
    return;
  }
  // Calls that are given new native objects are alike in being refused.
  const bool is_native = rule.form == Form::kPlain && rule.is_reported;
  rule.by_identity ? emit_identity(object, !is_native) : emit(address(type));
  if (is_log) return emit(kLog);
  // What such an object holds is state, even where it is an argument.
  if (rule.by_identity && !reads_.names) return;
  if (rule.has_python_class && reads_.names) {
    if (takes_stamps(object))
      stamps_->add_field(object, offsetof(PyObject, ob_type) / sizeof(intptr_t), path_);
    if (auto* own = reinterpret_cast<PyObject*>(type); position_of(own) < 0) visit_class(own);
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
  if (rule.contents != nullptr &&
      (!rule.contents_are_order || PyDict_Size(as_found(reads_.old_items, object, object)) > 1))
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
  if (object == volatile_value_) return emit(kEnd);
  // A model has thousands of ordered dicts. Asking for their attributes would make as many more.
  if (rule.form == Form::kDict && rule.dict_word > 0 && words(object)[rule.dict_word] == 0) {
    if (stamps_) stamps_->add_field(object, rule.dict_word, path_);
    return emit(kEnd);
  }
  const nb::object dict = dict_of(object);
  // A class's dict is never replaced, and a tensor's or a function's only by unpickling.
  if (stamps_ && rule.form != Form::kFunction && rule.form != Form::kTensor &&
      rule.form != Form::kClass)
    stamps_->add_attributes(object, dict.ptr(), rule.dict_word, path_);
  visit_dict(keep(dict), object);
}

void Walk::visit_contents(PyObject* object, PyObject* getter, const Rule& rule) {
  const nb::object present = nb::handle(getter)(nb::handle(object));
  const nb::handle contents = as_found(reads_.old_contents, object, present.ptr());
  if (stamps_ && !rule.is_value) {
    PyObject* source = rule.changes_with != nullptr
                           ? keep(nb::handle(rule.changes_with)(nb::handle(object)))
                           : nullptr;
    stamps_->add_contents(object, getter, contents.ptr(), rule.fields, source, path_);
  }
  Py_ssize_t index = 0;
  for (const nb::handle item : nb::borrow<nb::tuple>(keep(contents)))
    visit_child(original_of(item.ptr()), {.index = index++, .is_hidden = true});
  emit(kEnd);
}

void Walk::visit_child(PyObject* child, Key key) {
  if (depth_ == kDeepest) throw capture::Refusal("its Python state is nested too deeply");
  const nb::object alive = nb::borrow(child);
  key.parent = path_;
  key.root = root_;
  key.first_token = tokens_.size();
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
      return visit_sequence(items_for(object), false);
    case Form::kList:
      return visit_sequence(object, true);
    case Form::kDict:
      return visit_dict(object, nullptr);
    case Form::kTensor:
      return visit_tensor(object, rule);
    case Form::kFunction:
      return visit_function(object);
    case Form::kCell: {
      const nb::object present = content_of_cell(object);
      PyObject* old = as_found(reads_.old_items, object, nullptr);
      PyObject* content = present ? original_of(present.ptr()) : nullptr;
      if (old != nullptr) content = PyList_Size(old) != 0 ? PyList_GetItem(old, 0) : nullptr;
      if (stamps_) stamps_->add_cell(object, content, path_);
      return visit_child(content != nullptr ? keep(content) : nullptr,
                         {.holder = object, .is_hidden = true});
    }
    default:
      return;
  }
}

void Walk::visit_sequence(PyObject* sequence, bool is_list) {
  if (!is_list || !stamps_) {
    for (Py_ssize_t k = 0; k < (is_list ? PyList_Size : PyTuple_Size)(sequence); ++k) {
      PyObject* item = (is_list ? PyList_GetItem : PyTuple_GetItem)(sequence, k);
      visit_child(original_of(item), {.index = k, .holder = sequence});
    }
    return emit(kEnd);
  }
  const nb::object alive =
      nb::steal(PyList_AsTuple(as_found(reads_.old_items, sequence, sequence)));
  std::vector<PyObject*> items;
  for (const nb::handle item : alive) items.push_back(original_of(item.ptr()));
  const size_t first = stamps_->item_count();
  stamps_->add_list(sequence, items, path_);
  for (Py_ssize_t k = 0; k < std::ssize(items); ++k)
    visit_item(items[k], {.index = k, .holder = sequence}, first + k);
  emit(kEnd);
}

bool Walk::is_read(PyObject* owner, PyObject* name) {
  if (is_in(types_.rule(Py_TYPE(owner)).skipped, name) || is_in(types_.set_aside.ptr(), name))
    return false;
  return !reads_.names || is_in(reads_.names.ptr(), name) || is_whole_[position_of(owner)];
}

// `owner` is set if these are its attributes.
void Walk::visit_dict(PyObject* dict, PyObject* owner) {
  if (!stamps_ && PyDict_Size(dict) == 0) return emit(kEnd);
  PyObject* skipped = owner != nullptr ? types_.rule(Py_TYPE(owner)).skipped : nullptr;
  PyObject* aside =
      owner != nullptr && !types_.set_aside.empty() ? types_.set_aside.ptr() : nullptr;
  const bool reads_all = owner == nullptr || !reads_.names || is_whole_[position_of(owner)];
  Items items;
  std::vector<nb::object> alive;
  items.reserve(PyDict_Size(dict));
  alive.reserve(2 * items.capacity());
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  PyObject* source = as_found(reads_.old_items, dict, dict);
  while (PyDict_Next(source, &position, &key, &value) != 0) {
    const bool is_skipped = is_in(skipped, key) || is_in(aside, key);
    const bool counts = !is_skipped && (reads_all || is_in(reads_.names.ptr(), key));
    items.emplace_back(keep(key), counts ? original_of(value) : nullptr);
    if (!counts && !is_skipped) on_unread(key, dict, owner);
    if (!stamps_) alive.push_back(nb::borrow(key));
    if (counts) alive.push_back(nb::borrow(value));
  }
  size_t stamp = stamps_ ? stamps_->item_count() : 0;
  if (stamps_) stamps_->add_dict(dict, items, owner, path_);
  for (const auto& [name, item] : items) {
    stamp += 2;
    if (item == nullptr) continue;
    visit_child(name, {name, 0, owner != nullptr});
    visit_item(item, {name, 0, owner != nullptr, dict}, stamp - 1);
  }
  emit(kEnd);
}

void Walk::visit_tensor(PyObject* tensor, const Rule& rule) {
  Tokens& own = tensor_tokens_;
  own.clear();
  // Only an argument is asked for its sign, since state keeps its identity from call to call.
  if (!types_.describe(tensor, own) || (!stamps_ && types_.is_negated(tensor))) {
    has_unusual_tensor = true;
    emit(kUnusual);
    return visit_contents(tensor, types_.unusual_facts(), rule);
  }
  if (tensor == volatile_value_) volatile_slots_.back().token = tokens_.size();
  for (size_t k = 0; k < own.size(); ++k) emit(own[k], k == 0);
  note_spot(tensor, own.size() - 2);
  if (takes_stamps(tensor)) stamps_->add_tensor(tensor, own, path_);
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
                                : on_unread(code.ptr(), function, function);
}

void Walk::visit_closure_and_defaults(PyObject* function) {
  for (const char* name : {"__defaults__", "__kwdefaults__"})
    visit_child(keep(nb::getattr(function, name)), {.index = name[2], .is_hidden = true});
  const nb::object cells = nb::getattr(function, "__closure__");
  if (cells.is_none()) return;
  const nb::object names = nb::getattr(nb::getattr(function, "__code__"), "co_freevars");
  keep(names);
  for (Py_ssize_t k = 0; k < PyTuple_Size(cells.ptr()); ++k)
    visit_child(PyTuple_GetItem(cells.ptr(), k), {PyTuple_GetItem(names.ptr(), k), 0, true});
}

// Its attributes may have the same names as its objects' have, and so need other paths.
void Walk::visit_class(PyObject* type) {
  visit_child(type, {.index = address(type), .is_hidden = true});
}

void Walk::visit_bases(PyObject* type) {
  const int field = types_.fields().class_order;
  stamps_->add_field(type, field, path_);
  // The attribute could be a metaclass's own.
  auto* order = reinterpret_cast<PyObject*>(words(type)[field]);  // NOLINT(*-int-to-ptr)
  for (const nb::handle base : nb::borrow<nb::tuple>(keep(order))) {
    position_of(base.ptr()) < 0 && types_.is_written_in_python(base.ptr())
        ? visit_class(base.ptr())
        : emit(address(base.ptr()));
  }
}

void Walk::visit_entry(PyObject* dict, PyObject* name, bool is_opened, PyObject* owner) {
  nb::object value = nb::borrow(PyDict_GetItem(as_found(reads_.old_items, dict, dict), name));
  if (value) value = nb::borrow(original_of(value.ptr()));
  if (path_ == kStart) root_ = address(dict);
  stamps_->add_entry(keep(dict), keep(name), value.ptr(), owner, path_);
  if (is_opened || !value)
    return visit_item(value.ptr(), {name, 0, true, dict}, stamps_->item_count() - 1);
  emit_identity(keep(value));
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
  for (const auto& [path, container, key, old, owner] :
       stamps_->changes({[&](PyObject* a, PyObject* b) { return are_alike(a, b); },
                         [&](PyObject* owner, PyObject* name) { return is_read(owner, name); }})) {
    nb::list keys = keys_to(path);
    if (key && !key.is(Py_Ellipsis)) keys.append(nb::make_tuple(key, false));
    all.append(nb::make_tuple(keys, container ? container : nb::handle(Py_None),
                              key ? nb::handle(key) : absent, old ? nb::handle(old) : absent,
                              owner ? owner : nb::handle(Py_None)));
  }
  return all;
}

}  // namespace kiln::python::guards
