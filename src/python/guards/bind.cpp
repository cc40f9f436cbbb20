#include "python/guards/bind.h"

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "python/guards/guards.h"
#include "python/tensors.h"
#include "runtime/recording.h"

namespace kiln::python {
namespace {

using namespace guards;
using namespace nb::literals;

int traverse(const Types& types, visitproc visit, void* arg) {
  Py_VISIT(types.kept().ptr());
  return 0;
}

int traverse(const auto& holder, visitproc visit, void* arg) { return holder.traverse(visit, arg); }

// A compiled function is often part of the state that it guards, so cycles must be collectable.
template <typename Holder>
nb::type_slots collectable() {
  const traverseproc function = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    return nb::inst_ready(self) ? traverse(*nb::inst_ptr<Holder>(self), visit, arg) : 0;
  };
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(function)}, {}};
  return nb::type_slots(slots);
}

// Whether one of the tensors at the positions `written` shares memory with any other.
bool overlaps(const Types& types, const nb::list& tensors, const std::vector<int>& written) {
  struct Span {
    intptr_t begin;
    intptr_t end;
    bool is_written = false;
  };
  std::vector<Span> spans;
  spans.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    const dlpack::Tensor raw = try_to_describe(types.api(), tensor.ptr()).value();
    TensorInfo info = tensor_info(raw);
    info.dtype = DType::kU8;  // since only DLPack knows the size of an opaque element
    const auto begin = reinterpret_cast<intptr_t>(info.data);
    spans.push_back({begin, begin + span_bytes(info) * raw.type.bits / 8});
  }
  for (const int k : written) spans.at(k).is_written = true;
  std::ranges::sort(spans, {}, &Span::begin);
  intptr_t end_of_any = 0;
  intptr_t end_of_written = 0;
  for (const auto& [begin, end, is_written] : spans) {
    if (begin == end) continue;
    if (begin < (is_written ? end_of_any : end_of_written)) return true;
    end_of_any = std::max(end_of_any, end);
    if (is_written) end_of_written = std::max(end_of_written, end);
  }
  return false;
}

}  // namespace

void bind_guards(nb::module_& module) {
  nb::class_<Fields>(module, "Fields")
      .def("__init__", [](Fields* self, const nb::object& specimens, nb::handle dlpack_api) {
        new (self) Fields(find_fields(specimens, exchange_api(dlpack_api)));
      });
  nb::class_<Types>(module, "Types", collectable<Types>())
      .def(nb::init<const nb::object&, const Fields&>())
      .def("overlaps", overlaps);
  // A class's own dict, of which Python gives only a proxy.
  module.def("attributes_of", [](const nb::type_object& type) {
    return nb::steal(PyObject_GenericGetDict(type.ptr(), nullptr));
  });
  // Whoever holds one of these keeps its Types alive.
  nb::class_<Walk>(module, "Arguments", collectable<Walk>())
      .def("__init__",
           [](Walk* self, Types& types, nb::handle given, nb::handle named) {
             Walk walk(types);
             walk.visit(given.ptr());
             if (PyDict_Size(named.ptr()) != 0) walk.visit_inside(named.ptr(), Form::kDict);
             new (self) Walk(std::move(walk));
           })
      .def_prop_ro("key",
                   [](const Walk& self) {
                     return nb::bytes(self.tokens().data(), self.tokens().size() * sizeof(int64_t));
                   })
      .def_prop_ro("family", &Walk::family)
      .def_ro("objects", &Walk::objects)
      .def_ro("roots", &Walk::roots)
      .def_ro("has_unusual_tensor", &Walk::has_unusual_tensor);
  nb::class_<Guards>(module, "Guards", collectable<Guards>())
      .def(nb::init<Types&, nb::handle, const nb::list&, const nb::set&>(), "types"_a,
           "function"_a.none(), "roots"_a, "ignored"_a)
      .def("watch", &Guards::watch, "where"_a, "name"_a.none())
      .def_prop_ro("objects", &Guards::objects)
      .def_prop_ro("heavy_names", &Guards::heavy_names)
      .def_prop_ro("difference", &Guards::difference)
      .def("compare", &Guards::compare)
      .def("seal", &Guards::seal)
      .def("extend_from", &Guards::extend_from)
      .def("settings_hold", &Guards::settings_hold)
      .def("check", &Guards::check);
}

}  // namespace kiln::python
