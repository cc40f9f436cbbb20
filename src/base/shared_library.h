#pragma once

#include <memory>
#include <string>

namespace kiln {

// A library opened at run time.
class SharedLibrary {
 public:
  // Each returns null on failure; last_error() says why.
  static std::unique_ptr<SharedLibrary> open(const std::string& path);

  // The first of these that is loaded already, since PyTorch's copy suits its driver; or else the
  // first that can be opened.
  static std::unique_ptr<SharedLibrary> find(std::initializer_list<const char*> names);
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
