// The extension module lockstep_native, which python/lockstep/engine.py loads. It carries calls in
// both directions, and the engine runs without the GIL.
#include "python/objects.h"
// Python's header must come first.
#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include <array>

#include "core/error.h"
#include "core/tensor/python.h"
#include "python/entries.h"

namespace lockstep::python {
namespace {

PyObject* bridge_module = nullptr;  // This is lockstep.bridge, which is never unloaded.

// Clears Python's exception, and throws the type that stands for its cause.
[[noreturn]] void throw_raised() {
  std::array<PyObject*, 3> parts{};  // They are the type, the exception and the traceback.
  PyErr_Fetch(parts.data(), &parts[1], &parts[2]);
  PyErr_NormalizeException(parts.data(), &parts[1], &parts[2]);
  const std::array owned = {Reference(parts[0]), Reference(parts[1]), Reference(parts[2])};
  if (owned[2]) PyException_SetTraceback(parts[1], parts[2]);
  const Reference described(PyObject_CallMethod(bridge_module, "describe", "(O)", parts[1]));
  if (!described) {
    PyErr_Print();
    fail("Python raised an exception that cannot be shown");
  }
  const Values cause_and_text = from_python(described.get()).list();
  const std::string& cause = cause_and_text[0].string();
  const std::string& text = cause_and_text[1].string();
  TORCH_CHECK_WITH(OutOfMemoryError, cause != "memory", text);
  TORCH_CHECK(cause != "device", text);
  if (cause == "input") throw InputError(text);
  throw Error(text);
}

Value call_into_python(int64_t handle, const std::string& method, const Values& arguments) {
  const PyGILState_STATE state = PyGILState_Ensure();
  const auto release = c10::make_scope_exit([state] { PyGILState_Release(state); });
  try {
    if (PyErr_Occurred() != nullptr) throw Raised();
    if (method.empty()) return {};
    const Reference result =
        own(PyObject_CallMethod(bridge_module, "dispatch", "LsO", static_cast<long long>(handle),
                                method.c_str(), to_python(arguments).get()));
    return from_python(result.get());
  } catch (const Raised&) {
    throw_raised();
  }
}

// Returns the exit code, and the entry's result or else its error's text.
Values run_entry(const std::string& name, const Values& arguments) {
  PyThreadState* thread = PyEval_SaveThread();
  const auto take_gil = c10::make_scope_exit([thread] { PyEval_RestoreThread(thread); });
  try {
    return {int64_t{0}, call_entry(name, arguments)};
  } catch (const std::exception& error) {
    return {static_cast<int64_t>(exit_code_of(error)), message_of(error)};
  }
}

PyObject* call_from_python(PyObject* /*module*/, PyObject* arguments) {
  try {
    const Values given = from_python(arguments).list();
    return to_python(run_entry(given.at(0).string(), given.at(1).list())).release();
  } catch (const Raised&) {
    return nullptr;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
    return nullptr;
  }
}

PyObject* make_module() {
  static std::array<PyMethodDef, 2> methods = {
      {{"call", call_from_python, METH_VARARGS, "call(entry, arguments) -> [code, result]"}}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "lockstep_native", nullptr, -1,
                                   methods.data()};
  try {
    prepare_conversions();
    bridge_module = own(PyImport_ImportModule("lockstep.bridge")).release();
  } catch (const Raised&) {
    return nullptr;
  }
  connect(call_into_python);
  return PyModule_Create(&definition);
}

}  // namespace
}  // namespace lockstep::python

PyMODINIT_FUNC PyInit_lockstep_native() {  // NOLINT(readability-identifier-naming)
  return lockstep::python::make_module();
}
