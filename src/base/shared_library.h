#pragma once

#include <memory>
#include <string>

namespace kiln {

// A library opened at run time.
class SharedLibrary {
 public:
  // Each returns null on failure; last_error() says why.
  static std::unique_ptr<SharedLibrary> open(const std::string& path);
  static std::unique_ptr<SharedLibrary> already_loaded(const std::string& name);
  static std::string last_error();

  explicit SharedLibrary(void* handle) : handle_(handle) {}
  SharedLibrary(const SharedLibrary&) = delete;
  SharedLibrary& operator=(const SharedLibrary&) = delete;
  ~SharedLibrary();

  // Points `function` at the named symbol, or throws.
  template <typename Function>
  void bind(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  void* handle_;
};

}  // namespace kiln
