// Spares a walk where only such values have been replaced as every call replaces: a counter, a
// learning rate, a running state.
#include <algorithm>

#include "python/guards/walk.h"

namespace kiln::python::guards {
namespace {

bool has_attributes(PyObject* tensor) {
  return PyDict_Size(nb::steal(PyObject_GenericGetDict(tensor, nullptr)).ptr()) != 0;
}

}  // namespace

bool Walk::can_be_volatile(PyObject* value) {
  if (reads_.marks == nullptr || expected_ == nullptr || tokens_.size() >= reads_.marks->size() ||
      ((*reads_.marks)[tokens_.size()] & kVolatile) == 0 || value == nullptr)
    return false;
  if (number_token(value)) return true;
  Tokens own;
  const Rule& rule = types_.rule(Py_TYPE(value));
  return rule.form == Form::kTensor && rule.contents == nullptr && position_of(value) < 0 &&
         !has_attributes(value) && types_.describe(value, own);
}

void Walk::visit_item(PyObject* value, const Key& key, size_t stamp) {
  if (!stamps_) return visit_child(value, key);
  if (!can_be_volatile(value)) return visit_child(value != nullptr ? keep(value) : nullptr, key);
  const int position = number_token(value) ? -1 : static_cast<int>(objects.size());
  volatile_slots_.push_back({key.holder, key.name, key.index, stamp, nb::borrow(value), position});
  volatile_value_ = value;
  visit_child(value, key);
  volatile_value_ = nullptr;
}

bool Walk::replace(VolatileSlot& slot, PyObject* value, const Tokens& expected,
                   const Marks& marks) {
  if (value == nullptr || Py_TYPE(value) != Py_TYPE(slot.value.ptr())) return false;
  Tokens now;
  if (slot.position < 0) {
    const auto token = number_token(value);
    if (!token) return false;
    now = {*token};
  } else if ((value != slot.value.ptr() && position_of(value) >= 0) || has_attributes(value) ||
             !types_.describe(value, now)) {
    return false;
  }
  // A tensor's first token holds its rank.
  for (size_t k = 0; k < now.size(); ++k) {
    if (now[k] != expected[slot.token + k] && (marks[slot.token + k] & kOpen) == 0) return false;
  }
  std::ranges::copy(now, tokens_.begin() + static_cast<ptrdiff_t>(slot.token));
  if (slot.position >= 0) {
    if (positions_.erase(slot.value.ptr()) != 0) positions_[value] = slot.position;
    objects[slot.position] = nb::handle(value);
  }
  stamps_->replace_item(slot.stamp, value);
  slot.value = nb::borrow(value);
  return true;
}

bool Walk::refresh(const Tokens& expected, const Marks& marks, bool may_change) {
  return std::ranges::all_of(volatile_slots_, [&](VolatileSlot& slot) {
    PyObject* value = nullptr;
    if (slot.name != nullptr) {
      value = PyDict_GetItem(slot.holder, slot.name);
    } else if (slot.index < PyList_Size(slot.holder)) {
      value = PyList_GetItem(slot.holder, slot.index);
    }
    const bool is_new = value != slot.value.ptr();
    if (is_new && (!may_change || slot.is_shared)) return false;
    return (!is_new && slot.position < 0) || replace(slot, value, expected, marks);
  });
}

}  // namespace kiln::python::guards
