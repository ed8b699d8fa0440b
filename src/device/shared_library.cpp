#include "device/shared_library.h"

#include <dlfcn.h>

#include "core/error.h"

namespace lockstep {

SharedLibrary::SharedLibrary(std::string file) : file_(std::move(file)) {
  if (::dlopen(file_.c_str(), RTLD_LAZY | RTLD_GLOBAL) == nullptr) load_error_ = ::dlerror();
}

bool SharedLibrary::has(const char* function) const {
  return ::dlsym(RTLD_DEFAULT, function) != nullptr;
}

void* SharedLibrary::address_of(const char* function) const {
  if (void* address = ::dlsym(RTLD_DEFAULT, function)) return address;
  if (!load_error_.empty()) fail_input("cannot load {}: {}", file_, load_error_);
  fail_input("{} is too old: it lacks {}", file_, function);
}

}  // namespace lockstep
