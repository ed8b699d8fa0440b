#include "core/tensor/python.h"

#include <atomic>

#include "core/error.h"
#include "core/log.h"

namespace lockstep::python {
namespace {

std::atomic<Bridge> connected_bridge = nullptr;

Value call_method(int64_t handle, const std::string& method, const Values& arguments) {
  if (!is_connected()) {
    fail_input(
        "the recipe names Python code, but this program has no Python. Install lockstep beside "
        "your PyTorch with `launch/setup --python PATH`, and run that `lockstep`");
  }
  return connected_bridge.load()(handle, method, arguments);
}

}  // namespace

void connect(Bridge bridge) {
  connected_bridge = bridge;
}

bool is_connected() {
  return connected_bridge != nullptr;
}

Value call(const std::string& function, const Values& arguments) {
  return call_method(0, function, arguments);
}

void rethrow_from_backward() {
  // The bridge throws a pending exception before it calls anything.
  if (is_connected()) call("");
}

Object::Object(const std::string& type, const Values& arguments)
    : handle_(python::call("make", {type, arguments}).integer()) {}

Object::~Object() {
  try {
    python::call("release", {handle_});
  } catch (const std::exception& error) {
    log::warning("{}", message_of(error));
  }
}

Value Object::call(const std::string& method, const Values& arguments) const {
  return call_method(handle_, method, arguments);
}

}  // namespace lockstep::python
