#pragma once

#include <string>

namespace lockstep {

/// A library that only some hosts have. It is loaded on demand, and stays loaded. As with a linked
/// library, a function that the process has already takes precedence.
class SharedLibrary {
 public:
  explicit SharedLibrary(std::string file);

  bool has(const char* function) const;
  /// Points `pointer` at the function, and throws an `InputError` if there is none.
  template <class Function>
  void bind(Function*& pointer, const char* function) const {
    pointer = reinterpret_cast<Function*>(address_of(function));
  }

 private:
  void* address_of(const char* function) const;

  std::string file_;
  std::string load_error_;
};

}  // namespace lockstep
