#include "python/guards/bind.h"

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "python/collectable.h"
#include "python/guards/guards.h"
#include "python/guards/survey.h"
#include "python/tensors.h"

namespace kiln::python {
namespace {

using namespace guards;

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
    if (nb::isinstance<nb::int_>(tensor)) {
      spans.push_back({0, 0});
      continue;
    }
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

// A compiled function is often part of the state that it guards, so cycles must be collectable.
void bind_guards(nb::module_& module) {
  nb::class_<Fields>(module, "Fields")
      .def("__init__", [](Fields* self, const nb::object& specimens, nb::handle dlpack_api) {
        new (self) Fields(find_fields(specimens, exchange_api(dlpack_api)));
      });
  nb::class_<Types>(module, "Types", collectable<Types>())
      .def(nb::init<const nb::object&, const Fields&>())
      .def("overlaps", overlaps)
      .def_ro("set_aside", &Types::set_aside)
      .def("expect_log", [](Types& self, nb::handle log, bool is_one) {
        is_one ? void(self.logs.insert(log.ptr())) : void(self.logs.erase(log.ptr()));
      });
  nb::class_<History>(module, "History")
      .def(nb::init<>())
      .def("note_arguments",
           [](History& self, Types& types, const nb::list& given, const nb::dict& named) {
             Walk walk(types, {.notes_spots = true}, nullptr);
             walk.visit_arguments(given.ptr(), named.ptr());
             nb::list found;
             self.note(walk, &found, true);
             return found;
           });
  // A class's own dict, of which Python gives only a proxy.
  module.def("attributes_of", [](const nb::type_object& type) {
    return nb::steal(PyObject_GenericGetDict(type.ptr(), nullptr));
  });
  // Whoever holds one of the following keeps its Types alive.
  nb::class_<Arguments>(module, "Arguments", collectable<Arguments>())
      .def("__init__",
           [](Arguments* self, Types& types, nb::handle given, nb::handle named) {
             Arguments walk(types);
             walk.visit_arguments(given.ptr(), named.ptr());
             new (self) Arguments(std::move(walk));
           })
      .def_prop_ro("key",
                   [](const Arguments& self) {
                     return nb::bytes(self.tokens().data(), self.tokens().size() * sizeof(int64_t));
                   })
      .def_prop_ro("open_values",
                   [](const Arguments& self) {
                     const Tokens& values = self.open_values;
                     return nb::bytes(values.data(), values.size() * sizeof(int64_t));
                   })
      .def_prop_ro("family", &Walk::family)
      .def_ro("objects", &Walk::objects)
      .def_ro("roots", &Walk::roots)
      .def_ro("state", &Arguments::state)
      .def_ro("has_unusual_tensor", &Walk::has_unusual_tensor);
  nb::class_<Snapshot>(module, "Snapshot", collectable<Snapshot>())
      .def("__init__",
           [](Snapshot* self, Types& types, nb::handle arguments) {
             Snapshot walk(types, {}, nullptr);
             walk.visit(arguments.ptr());
             new (self) Snapshot(std::move(walk));
           })
      .def_ro("objects", &Walk::objects)
      .def("is_untouched", [](Snapshot& self) { return self.stamps().hold(); })
      .def("changes", &Walk::changes);
  nb::class_<Survey>(module, "Survey", collectable<Survey>())
      .def(nb::init<Types&, const nb::set&, const nb::set&>())
      .def(
          "visit", [](Survey& self, nb::handle object) { self.visit_root(object.ptr(), 0); },
          nb::arg().none())
      .def("visit_entry",
           [](Survey& self, const nb::dict& where, nb::handle key, bool is_opened) {
             self.visit_entry(where.ptr(), key.ptr(), is_opened);
           })
      .def(
          "has_reached",
          [](const Survey& self, nb::handle object) { return self.position_of(object.ptr()) >= 0; },
          nb::arg().none())
      .def("has_function_of", &Survey::has_function_of)
      .def("read", &Survey::read)
      .def("read_whole", &Survey::read_whole, nb::arg().none())
      .def("keys_to", [](const Survey& self, int path) { return self.keys_to(path); })
      .def("changes", &Walk::changes)
      .def_ro("objects", &Walk::objects)
      .def("look_through",
           [](Survey& self, nb::dict originals, nb::dict replaced) {
             self.originals = std::move(originals);
             self.replaced = std::move(replaced);
           })
      .def_ro("replaced", &Survey::replaced)
      .def("logs_met",
           [](const Survey& self, const Types& types) {
             nb::list logs;
             for (const nb::handle object : self.objects) {
               if (types.logs.contains(object.ptr())) logs.append(object);
             }
             return logs;
           })
      .def_ro("reports", &Survey::reports);
  nb::class_<Guards>(module, "Guards", collectable<Guards>())
      .def(nb::init<Types&, const Arguments&, nb::list, const nb::set&, const nb::set&,
                    const nb::list&, nb::handle>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def_prop_ro("snapshot", &Guards::snapshot)
      .def_prop_ro("difference", &Guards::difference)
      .def("let_go", &Guards::let_go)
      .def("pick", &Guards::pick)
      .def("changed_answer", &Guards::changed_answer)
      .def("expects_as", &Guards::expects_as)
      .def("admits", &Guards::admits)
      .def("find_varying", &Guards::find_varying)
      .def("check", &Guards::check);
}

}  // namespace kiln::python
