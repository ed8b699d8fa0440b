#include "python/objects.h"

namespace lockstep::python {
namespace {

// These two functions of PyTorch's pass a tensor's implementation as a pointer, so that the module
// needs neither libtorch_python nor its version of pybind11.
struct Torch {
  PyObject* tensor_type = nullptr;
  PyObject* wrap = nullptr;
  PyObject* unwrap = nullptr;
};
Torch torch_objects;  // They are never freed, since the module is never unloaded.

Reference string_to_python(const std::string& text) {
  return own(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape"));
}

std::string bytes_from_python(PyObject* bytes) {
  return {PyBytes_AsString(bytes), static_cast<size_t>(PyBytes_Size(bytes))};
}

at::Tensor tensor_from_python(PyObject* object) {
  const Reference capsule =
      own(PyObject_CallFunctionObjArgs(torch_objects.unwrap, object, nullptr));
  auto* pointer = static_cast<c10::TensorImpl*>(
      PyCapsule_GetPointer(capsule.get(), PyCapsule_GetName(capsule.get())));
  if (pointer == nullptr) throw Raised();
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(pointer));
}

}  // namespace

Reference own(PyObject* object) {
  if (object == nullptr) throw Raised();
  return Reference(object);
}

void prepare_conversions() {
  const Reference module = own(PyImport_ImportModule("torch._C"));
  const auto get = [&](const char* name) {
    return own(PyObject_GetAttrString(module.get(), name)).release();
  };
  torch_objects = {get("TensorBase"), get("_wrap_tensor_impl"), get("_tensor_impl_raw_handle")};
}

Reference to_python(const Value& value) {
  if (value.is_tensor() && value.tensor().defined()) {
    const Reference capsule =
        own(PyCapsule_New(value.tensor().unsafeGetTensorImpl(), nullptr, nullptr));
    return own(PyObject_CallFunctionObjArgs(torch_objects.wrap, capsule.get(), nullptr));
  }
  if (value.is_flag()) return own(PyBool_FromLong(value.flag() ? 1 : 0));
  if (value.is_integer()) return own(PyLong_FromLongLong(value.integer()));
  if (value.is_number()) return own(PyFloat_FromDouble(value.number()));
  if (value.is_string()) return string_to_python(value.string());
  if (value.is_list()) {
    Reference list = own(PyList_New(0));
    for (const Value& item : value.list()) {
      if (PyList_Append(list.get(), to_python(item).get()) != 0) throw Raised();
    }
    return list;
  }
  if (!value.is_dict()) return own(Py_NewRef(Py_None));
  Reference dict = own(PyDict_New());
  for (const auto& [key, item] : value.dict()) {
    if (PyDict_SetItem(dict.get(), string_to_python(key).get(), to_python(item).get()) != 0)
      throw Raised();
  }
  return dict;
}

Value from_python(PyObject* object) {
  if (object == Py_None) return {};
  if (PyType_IsSubtype(Py_TYPE(object), reinterpret_cast<PyTypeObject*>(torch_objects.tensor_type)))
    return tensor_from_python(object);
  if (PyBool_Check(object)) return object == Py_True;
  if (PyFloat_Check(object)) return PyFloat_AsDouble(object);
  if (PyLong_Check(object)) {
    const int64_t integer = PyLong_AsLongLong(object);
    if (integer == -1 && PyErr_Occurred() != nullptr) throw Raised();
    return integer;
  }
  if (PyBytes_Check(object)) return bytes_from_python(object);
  if (PyUnicode_Check(object))
    return bytes_from_python(
        own(PyUnicode_AsEncodedString(object, "utf-8", "surrogateescape")).get());
  if (PyList_Check(object) || PyTuple_Check(object)) {
    Values items;
    for (Py_ssize_t i = 0; i < PySequence_Size(object); ++i)
      items.push_back(from_python(own(PySequence_GetItem(object, i)).get()));
    return items;
  }
  if (!PyDict_Check(object)) {
    PyErr_Format(PyExc_TypeError, "the engine takes no %R", Py_TYPE(object));
    throw Raised();
  }
  Value::Dict dict;
  PyObject* key = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(object, &position, &key, &item) != 0;)
    dict.emplace_back(from_python(key).string(), from_python(item));
  return dict;
}

}  // namespace lockstep::python
