#include "python/guards/fields.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "python/guards/dict_versions.h"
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

int word_count(nb::handle object) {
  return nb::cast<int>(object.type().attr("__basicsize__")) / int{sizeof(intptr_t)};
}

int find_attribute(nb::handle object, const char* name) {
  const auto value = reinterpret_cast<intptr_t>(nb::getattr(object, name).ptr());
  const int found =
      find_word(word_count(object), [&](int k) { return words(object.ptr())[k] == value; });
  if (found == 0) fail(Fault::kEnvironment, "Kiln does not support this build of Python: ", name);
  return found;
}

// Some releases of CPython miss a store to an attribute. Each edit is made until the interpreter
// has specialised it, and must still show.
bool dict_versions_show_edits(const nb::object& specimens) {
  const nb::object dict = specimens.attr("__dict__");
  const intptr_t* version = dict_version(dict.ptr());
  for (int round = 0; version != nullptr && round < 100; ++round) {
    for (const nb::handle edit : specimens.attr("edits")) {
      const intptr_t before = *version;
      edit(specimens);
      if (*version == before) return false;
    }
  }
  return version != nullptr;
}

void find_tensor_fields(const nb::object& specimens, const dlpack::ExchangeApi& api,
                        Fields& fields) {
  const nb::object plain = specimens.attr("plain");
  const auto address = nb::cast<intptr_t>(specimens.attr("address_of_plain"));
  const int at =
      find_word(word_count(plain), [&](int k) { return words(plain.ptr())[k] == address; });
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
  const nb::object function = specimens.attr("function");
  Fields fields{
      find_attribute(function.attr("__closure__")[0], "cell_contents"),
      find_attribute(specimens.type(), "__mro__"),
      {find_attribute(function, "__code__"), find_attribute(function, "__name__"),
       find_attribute(function, "__defaults__"), find_attribute(function, "__kwdefaults__")},
      dict_versions_show_edits(specimens)};
  find_tensor_fields(specimens, api, fields);
  return fields;
}

}  // namespace kiln::python::guards
