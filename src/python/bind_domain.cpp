#include "python/bind_domain.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/text.h"
#include "capture/coverage.h"
#include "runtime/host.h"
#include "sym/text.h"

namespace kiln::python {
namespace {

namespace nb = nanobind;

using Texts = std::vector<std::string>;

Exprs parse_over_any_sizes(const Texts& texts, size_t count, sym::Context& context) {
  for (size_t k = 0; k < count; ++k) context.new_size(0, sym::kInfinity, 0);
  return parse_sizes(texts, context);
}

std::vector<int64_t> evaluate_sizes(const Texts& texts, const std::vector<int64_t>& values) {
  sym::Context context;
  std::vector<int64_t> results;
  for (const Expr e : parse_over_any_sizes(texts, values.size(), context))
    results.push_back(evaluate(e, values));
  return results;
}

std::optional<std::vector<int64_t>> find_uncovered(
    const std::vector<std::tuple<int64_t, int64_t, int64_t, bool>>& given, const Texts& sizes,
    std::vector<Domain> domains) {
  std::vector<capture::Range> ranges;
  ranges.reserve(given.size());
  for (const auto& [least, most, example, is_swept] : given)
    ranges.push_back({least, most, example, is_swept});
  sym::Context context;
  return capture::find_uncovered(ranges, parse_over_any_sizes(sizes, ranges.size(), context),
                                 std::move(domains));
}

nb::list list_linear_conditions(const Domain& domain) {
  nb::list all;
  for (const auto& [is_equality, terms, constant] : capture::linear_conditions(domain))
    all.append(nb::make_tuple(is_equality, terms, constant));
  return all;
}

}  // namespace

Exprs parse_sizes(const Texts& texts, sym::Context& context) {
  Exprs sizes;
  for (const std::string& text : texts) {
    Scanner in(text);
    sizes.push_back(sym::parse(in, context));
  }
  return sizes;
}

void bind_domain(nb::module_& module) {
  nb::class_<Domain>(module, "Domain")
      .def("admits_example_of", &Domain::admits_example_of)
      .def("admit",
           [](const Domain& self, const nb::bytes& given) {
             return self.admit(
                 {static_cast<const int64_t*>(given.data()), given.size() / sizeof(int64_t)});
           })
      .def("with_given",
           [](Domain self, const Texts& sizes) {
             self.given = parse_sizes(sizes, *self.context);
             return self;
           })
      .def("linear_conditions", list_linear_conditions);
  module.def("simplify_size", [](const std::string& text, size_t count) {
    sym::Context context;
    return cat(parse_over_any_sizes({text}, count, context)[0]);
  });
  module.def("evaluate_sizes", evaluate_sizes);
  module.def("find_uncovered", find_uncovered);
}

}  // namespace kiln::python
