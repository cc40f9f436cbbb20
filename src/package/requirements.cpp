// What a package asks of the machine, and of its caller.
#include <algorithm>
#include <set>

#include "base/cpu_levels.h"
#include "base/error.h"
#include "package/package.h"
#include "runtime/cuda_driver.h"

namespace kiln::package {
namespace {

// The size that a dimension decides: the dimension is a multiple of it, plus a constant.
struct Linear {
  Expr size;
  int64_t factor = 1;
  int64_t constant = 0;
};

std::optional<Linear> as_linear(Expr e) {
  if (e->kind == sym::Kind::kVar) return Linear{e};
  if (e->kind != sym::Kind::kSum || e->terms.size() != 1) return std::nullopt;
  const auto& [factor, size] = e->terms[0];
  if (size->kind != sym::Kind::kVar || factor <= 0 || factor > INT32_MAX || e->value > INT32_MAX ||
      e->value < INT32_MIN)
    return std::nullopt;
  return Linear{size, factor, e->value};
}

Exprs sizes_in(const Port& port) {
  Exprs sizes;
  for (const Expr whole : port.sizes) {
    sym::visit(whole, [&](Expr e) {
      if (e->kind == sym::Kind::kVar && std::ranges::count(sizes, e) == 0) sizes.push_back(e);
    });
  }
  return sizes;
}

[[noreturn]] void reject(const Port& port, const Given& given, std::string_view more = "") {
  fail(Fault::kInput, "input ", quoted(port.name), " must be ", describe(port), more, ", but is ",
       given.type, '[', join(given.sizes), "] on ", given.device);
}

}  // namespace

void append(std::string& out, ElementType type) {
  constexpr std::array<std::string_view, 7> kFamilies{"int",    "uint",    "float", "handle",
                                                      "bfloat", "complex", "bool"};
  if (type.code >= std::ssize(kFamilies)) {
    out += cat("DLPack type ", type.code, " of ", type.bits, " bits");
  } else {
    out += kFamilies[type.code] == "bool" ? "bool" : cat(kFamilies[type.code], type.bits);
  }
}

std::string describe(const Port& port) {
  const Exprs sizes = sizes_in(port);
  const auto range = [](Expr size) {
    return cat(size, " from ", size->lo, size->hi < sym::kInfinity ? cat(" to ", size->hi) : "");
  };
  return cat(port.type, '[', join(port.sizes), "] on ", port.device, sizes.empty() ? "" : ", with ",
             join(sizes, " and ", range));
}

std::vector<std::string> Package::pytorch_ops() const {
  std::set<std::string> names;
  for (const Step& step : std::span(program.steps).first(program.steps.size() - 1)) {
    const auto* call = std::get_if<Call>(&step.action);
    if (call != nullptr && !builtin::serves(*call)) names.insert(call->name);
  }
  return {names.begin(), names.end()};
}

void check_machine(const Package& package) {
  const int own = detect_cpu_level();
  const auto levels = std::span(kCpuLevels).first(own);
  std::set<Device> devices;
  for (const Step& step : package.program.steps) {
    if (const auto* launch = std::get_if<Launch>(&step.action)) devices.insert(launch->device);
  }
  for (const Device device : devices) {
    if (!device.is_cuda()) {
      if (std::ranges::count(levels, package.cpu_level, &CpuLevel::name) != 0) continue;
      fail(Fault::kEnvironment, "the package was compiled for ", package.cpu_level,
           " processors, and this one is ", levels.back().name);
    }
    const int wanted = package.gpu_architecture;
    const int actual = CudaDevice::get(device).compute_capability();
    if (actual / 10 != wanted / 10 || actual < wanted)
      fail(Fault::kEnvironment, "the package was compiled for sm_", wanted, " GPUs, and ", device,
           " is sm_", actual);
  }
}

std::vector<int64_t> check_inputs(const Package& package, std::span<const Given> inputs) {
  const std::vector<Port>& ports = package.inputs;
  if (inputs.size() != ports.size()) {
    fail(Fault::kInput, "the model takes ", ports.size(), " inputs (",
         join(ports, ", ", [](const Port& port) { return port.name; }), "), but got ",
         inputs.size());
  }
  std::vector<int64_t> values(package.program.context->sizes().size());
  std::vector<const Port*> deciders(values.size());
  for (size_t k = 0; k < ports.size(); ++k) {
    const Port& port = ports[k];
    const Given& given = inputs[k];
    if (given.type != port.type || given.device != port.device ||
        given.sizes.size() != port.sizes.size() ||
        std::ranges::any_of(given.sizes,
                            [](int64_t size) { return size < 0 || size > INT64_MAX / 2; }))
      reject(port, given);
    for (size_t dim = 0; dim < port.sizes.size(); ++dim) {
      const auto linear = as_linear(port.sizes[dim]);
      if (!linear || deciders[linear->size->value] != nullptr) continue;
      const int64_t value = values[linear->size->value] =
          (given.sizes[dim] - linear->constant) / linear->factor;
      if (value < linear->size->lo || value > linear->size->hi) reject(port, given);
      deciders[linear->size->value] = &port;
    }
  }
  for (size_t k = 0; k < ports.size(); ++k) {
    const auto value_of = [&](Expr e) { return evaluate(e, values); };
    if (std::ranges::equal(ports[k].sizes, inputs[k].sizes, {}, value_of)) continue;
    std::string decided;
    for (const Expr size : sizes_in(ports[k])) {
      const Port* decider = deciders[size->value];
      if (decider != nullptr && decider != &ports[k])
        decided += cat(", where ", quoted(decider->name), " makes ", size, " equal to ",
                       values[size->value]);
    }
    reject(ports[k], inputs[k], decided);
  }
  return values;
}

}  // namespace kiln::package
