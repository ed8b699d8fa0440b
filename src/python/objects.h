#pragma once

// Converts between the engine's values and Python's objects. The caller holds the GIL.

#define Py_LIMITED_API 0x030b0000  // NOLINT(readability-identifier-naming)
#include <Python.h>

#include <exception>
#include <memory>

#include "core/tensor/value.h"

namespace lockstep::python {

struct DropReference {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Reference = std::unique_ptr<PyObject, DropReference>;

/// Says that Python's error indicator is set.
struct Raised : std::exception {};

/// Owns the result of a call of Python's API, and throws `Raised` if that is null.
Reference own(PyObject* object);

/// Imports torch, once, before any conversion.
void prepare_conversions();

/// Bytes of a string that are not UTF-8 become surrogates, as in a file's name, and turn back.
Reference to_python(const Value& value);
/// Takes tensors, numbers, strings, bytes and None, and lists, tuples and dicts of those.
Value from_python(PyObject* object);

}  // namespace lockstep::python
