#include "base/shared_library.h"

#include <dlfcn.h>

#include "base/error.h"

namespace kiln {
namespace {

std::unique_ptr<SharedLibrary> adopt(void* handle) {
  return handle != nullptr ? std::make_unique<SharedLibrary>(handle) : nullptr;
}

}  // namespace

std::unique_ptr<SharedLibrary> SharedLibrary::open(const std::string& path) {
  return adopt(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL));
}

std::unique_ptr<SharedLibrary> SharedLibrary::find(std::initializer_list<const char*> names) {
  for (const int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW | RTLD_LOCAL}) {
    for (const char* name : names) {
      if (auto library = adopt(dlopen(name, flags))) return library;
    }
  }
  return nullptr;
}

std::string SharedLibrary::last_error() {
  const char* message = dlerror();
  return message != nullptr ? message : "unknown error";
}

SharedLibrary::~SharedLibrary() { dlclose(handle_); }

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(Fault::kEnvironment, "cannot find ", name, ": ", last_error());
  return address;
}

}  // namespace kiln
