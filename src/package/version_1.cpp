// Version 1 has one program, whose sizes are the ports' too, and weights that are folded already.
#include "package/manifest.h"
#include "package/requirements.h"

namespace kiln::package {
namespace {

std::vector<int64_t> values_of(const Exprs& all) {
  std::vector<int64_t> values;
  values.reserve(all.size());
  for (const Expr e : all) values.push_back(e.constant().value_or(-1));
  return values;
}

}  // namespace

Package read_version_1(Manifest& in, std::string_view program) {
  Package package{.version = 1};
  Build& build = package.builds.emplace_back();
  Variant& variant = build.variants.emplace_back();
  Routine& routine = variant.routine;
  in.expect("target");
  build.cpu_level = in.string_literal();
  package.gpu_architecture = in.bounded("gpu", 0, 9999);
  in.binaries();
  routine.program = in.program(program);
  package.context = routine.program.context;
  in.ports(package);
  int numbers = 0;
  for (const int id : routine.program.arguments) {
    const Buffer& buffer = routine.program.buffers[id];
    in.expect("argument");
    if (in.accept("size")) {
      routine.sources.push_back({Source::Kind::kNumber, numbers++});
    } else if (const bool is_state = in.accept("state"); is_state || in.accept("weight")) {
      routine.sources.push_back({Source::Kind::kWeight, static_cast<int>(package.weights.size())});
      package.weights.push_back({{in.string_literal()},
                                 is_state,
                                 true,
                                 in.type(),
                                 buffer.device,
                                 values_of(buffer.sizes),
                                 values_of(buffer.strides),
                                 in.blob()});
    } else {
      routine.sources.push_back({Source::Kind::kInput, in.bounded("input", 0, INT32_MAX)});
    }
  }
  variant.constants = in.constants();
  package.structure = in.structure();
  Exprs sizes;
  for (const Port& port : package.inputs)
    sizes.insert(sizes.end(), port.sizes.begin(), port.sizes.end());
  variant.domain = domain_of(routine.program, sizes);
  return package;
}

}  // namespace kiln::package
