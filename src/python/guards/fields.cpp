#include "python/guards/fields.h"

#include <algorithm>
#include <vector>

#include "python/tensors.h"

namespace kiln::python::guards {
namespace {

namespace nb = nanobind;

constexpr int kFurthest = 32;

template <typename Predicate>
int find_word(int end, const Predicate& is_it) {
  for (int k = 2; k < end; ++k) {
    if (is_it(k)) return k;
  }
  return 0;
}

int find_field(nb::handle object, intptr_t value) {
  const int end = nb::cast<int>(object.type().attr("__basicsize__")) / int{sizeof(intptr_t)};
  return find_word(end, [&](int k) { return words(object.ptr())[k] == value; });
}

int find_attribute(nb::handle object, const char* name) {
  return find_field(object, reinterpret_cast<intptr_t>(nb::getattr(object, name).ptr()));
}

// Up to CPython 3.13, the word after a dict's size changes with each write. `bump` is called until
// the interpreter has specialised its store, which must still show.
int find_dict_version(nb::handle instance, nb::handle bump) {
  constexpr int kAfterSize = 3;
  const nb::object dict = instance.attr("__dict__");
  for (int k = 0; k < 100; ++k) {
    const intptr_t before = words(dict.ptr())[kAfterSize];
    bump(instance);
    if (words(dict.ptr())[kAfterSize] == before) return 0;
  }
  return kAfterSize;
}

void find_tensor_fields(const nb::object& specimens, const dlpack::ExchangeApi& api,
                        Fields& fields) {
  const nb::object plain = specimens.attr("plain");
  const int at = find_field(plain, nb::cast<intptr_t>(specimens.attr("address_of_plain")));
  const auto described = try_to_describe(api, plain.ptr());
  if (at == 0 || !described) return;
  const auto impl = [&](const char* name) { return follow(words(specimens.attr(name).ptr()), at); };
  const intptr_t* own = impl("plain");
  const int sizes = find_word(kFurthest, [&](int k) { return own + k == words(described->sizes); });
  const int autograd = find_word(sizes, [&](int k) { return own[k] == 0 && impl("leaf")[k] != 0; });
  if (autograd == 0) return;
  const auto meta = [&](const char* name) { return follow(impl(name), autograd); };
  fields.autograd_grad_fn =
      find_word(kFurthest, [&](int k) { return meta("leaf")[k] == 0 && meta("inner")[k] != 0; });
  const auto first_byte = [&](const char* name, int k) { return meta(name)[k] & 0xff; };
  fields.autograd_flags = find_word(
      kFurthest, [&](int k) { return first_byte("leaf", k) == 1 && first_byte("frozen", k) == 0; });
  // The strides follow the sizes, and then the offset, the element count, the type and the keys.
  fields.impl_end = sizes + 2 * Fields::kHighestInlineRank + 4;
  fields.impl_autograd = autograd;
  const intptr_t type = own[fields.impl_end - 2];
  specimens.attr("retype_plain")();
  if (own[fields.impl_end - 2] != type && fields.autograd_flags != 0 &&
      fields.autograd_grad_fn != 0)
    fields.tensor_impl = at;
}

}  // namespace

Fields find_fields(const nb::object& specimens, const dlpack::ExchangeApi& api) {
  const nb::object function = specimens.attr("bump");
  Fields fields{find_dict_version(specimens, function),
                find_attribute(function.attr("__closure__")[0], "cell_contents"),
                find_attribute(function, "__code__"), find_attribute(function, "__defaults__"),
                find_attribute(function, "__kwdefaults__")};
  find_tensor_fields(specimens, api, fields);
  return fields;
}

}  // namespace kiln::python::guards
