#pragma once

// The engine's way to the user's Python. It needs none of Python's headers: src/python connects an
// interpreter, and python/lockstep/bridge holds the other half of each component.

#include <exception>
#include <string>

#include "core/tensor/value.h"

namespace lockstep::python {

/// Calls a method of the object that has the number `handle`, where 0 is the module
/// lockstep.bridge.
using Bridge = Value (*)(int64_t handle, const std::string& method, const Values& arguments);

/// Python's extension module calls this once. An interpreter belongs to the whole process.
void connect(Bridge bridge);
bool is_connected();

/// Calls a function of lockstep.bridge from any thread. Tensors are shared, and not copied.
///
/// Python's exception is thrown with its traceback, as the type that stands for its cause: an
/// `InputError`, an `Error`, a `c10::OutOfMemoryError`, or a `c10::Error` for a device's error.
Value call(const std::string& function, const Values& arguments = {});

/// Throws the exception that Python code in this thread's backward pass has raised, if there is
/// one.
void rethrow_from_backward();

/// Owns one Python object.
class Object {
 public:
  /// Makes an instance of one of the classes that lockstep.bridge exports.
  Object(const std::string& type, const Values& arguments);
  /// Owns an object that Python has handed over with `lockstep.bridge.hold`.
  explicit Object(int64_t handle) : handle_(handle) {}
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  ~Object();

  /// Calls a method, as `python::call` does a function.
  Value call(const std::string& method, const Values& arguments = {}) const;

 private:
  int64_t handle_;
};

}  // namespace lockstep::python
