// Every operator on the stand-in: the CPU's kernel, run on host aliases of the device's tensors.
#include <ATen/ATen.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>
#include <torch/library.h>

#include <cstring>

#include "standin/cuda_rules.h"
#include "standin/memory.h"
#include "standin/standin.h"
#include "standin/steps.h"
#include "standin/timeline.h"

namespace lockstep::standin {
namespace {

constexpr c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);
constexpr c10::DispatchKeySet kHostKeys(c10::DispatchKey::CPU);

bool is_on_device(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kDeviceType;
}

void touch(const at::Tensor& tensor, bool writes, const std::string& name) {
  if (tensor.numel() == 0) return;
  note_access(tensor.const_data_ptr(),
              at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()),
              writes, thread_state().stream, name);
}

at::Tensor host_alias(const at::Tensor& tensor) {
  c10::Storage storage({}, tensor.storage().nbytes(),
                       c10::DataPtr(host_address(tensor.storage().data()), at::kCPU),
                       c10::GetDefaultCPUAllocator(), /*resizable=*/true);
  at::Tensor alias =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kHostKeys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// A kernel may have resized its result, and so given the alias other memory or another shape.
void follow_alias(const at::Tensor& tensor, const at::Tensor& alias) {
  const c10::Storage& storage = alias.storage();
  if (storage.data() != host_address(tensor.storage().data())) {
    c10::DataPtr memory = device_allocator().allocate(storage.nbytes());
    if (storage.nbytes() > 0)
      std::memcpy(host_address(memory.get()), storage.data(), storage.nbytes());
    tensor.storage().set_data_ptr_noswap(std::move(memory));
    tensor.storage().set_nbytes(storage.nbytes());
  }
  if (tensor.sizes() != alias.sizes() || tensor.strides() != alias.strides() ||
      tensor.storage_offset() != alias.storage_offset()) {
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(),
                                                        alias.storage_offset());
  }
}

void wait_for_current_stream(const std::string& what) {
  forbid_wait_in_step(what);
  host_waits(mark_of(thread_state().stream));
}

// Replaces each tensor in `value` by what `change` gives for it.
void change_tensors(c10::IValue& value,
                    const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = change(value.toTensor());
  } else if (value.isList() && (value.isTensorList() || value.isOptionalTensorList())) {
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      change_tensors(item, change);
      list.set(i, std::move(item));
    }
    value = list;
  }
}

// One launch of one operator.
class Launch {
 public:
  Launch(const c10::OperatorHandle& op, std::string name, torch::jit::Stack& stack)
      : op_(op), name_(std::move(name)), stack_(stack) {}

  void run() {
    const auto& formals = op_.schema().arguments();
    for (size_t i = 0; i < formals.size(); ++i) {
      c10::IValue& argument = torch::jit::peek(stack_, i, formals.size());
      if (argument.isDevice()) {
        guard_.reset_device(argument.toDevice());
        argument = c10::Device(at::kCPU);
      }
      change_tensors(argument, [&](const at::Tensor& tensor) { return take(tensor, formals[i]); });
    }
    if (name_ != "resize_") count_operator(name_);
    {
      const c10::impl::ExcludeDispatchKeyGuard plain(
          c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
      op_.redispatchBoxed(kHostKeys, &stack_);
    }
    for (const auto& [tensor, alias] : written_) {
      follow_alias(tensor, alias);
      touch(tensor, true, name_);
    }
    const size_t results = op_.schema().returns().size();
    for (size_t i = 0; i < results; ++i) {
      change_tensors(torch::jit::peek(stack_, i, results),
                     [&](const at::Tensor& tensor) { return give(tensor); });
    }
  }

 private:
  at::Tensor take(const at::Tensor& tensor, const c10::Argument& formal) {
    const bool writes = formal.alias_info() != nullptr && formal.alias_info()->isWrite();
    if (!is_on_device(tensor)) {
      const bool scalar = tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
                          (tensor.dim() == 0 && !writes && takes_host_scalars(op_, name_));
      if (scalar || formal.name() == "indices") return tensor;
      report_fault("mixed devices",
                   fmt::format("{} gets '{}' on {}", name_, formal.name(), tensor.device().str()));
    }
    guard_.reset_device(tensor.device());
    inputs_.push_back(tensor);
    at::Tensor alias = host_alias(tensor);
    if (writes) {
      written_.emplace_back(tensor, alias);
    } else {
      touch(tensor, false, name_);
    }
    return alias;
  }

  at::Tensor give(const at::Tensor& result) {
    for (const auto& [tensor, alias] : written_) {
      if (result.is_same(alias)) return tensor;
    }
    at::Tensor tensor =
        at::detail::empty_generic({0}, &device_allocator(), kDeviceKeys, result.scalar_type(), {});
    follow_alias(tensor, result);
    touch(tensor, true, name_);
    return tensor;
  }

  const c10::OperatorHandle& op_;
  std::string name_;
  torch::jit::Stack& stack_;
  c10::OptionalDeviceGuard guard_;
  std::vector<at::Tensor> inputs_;  // Their aliases do not keep them alive.
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;
};

void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string name = schema.name().substr(schema.name().find("::") + 2);
  const auto arguments = std::span(*stack).last(schema.arguments().size());
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const bool only_metadata = (alias != nullptr && !alias->isWrite()) ||
                             (name == "set_" && !schema.overload_name().empty());
  // The CPU's kernel of a `_foreach_` operator is a loop, which comes back here for each tensor.
  if (only_metadata || (name.starts_with("_foreach_") && !takes_the_fast_route(arguments))) {
    return op.redispatchBoxed(kHostKeys, stack);
  }
  if (is_nondeterministic(name)) at::Context::alertNotDeterministic(name);
  if (makes_the_host_wait(name, arguments)) wait_for_current_stream(name);
  Launch(op, name, *stack).run();
}

at::Tensor& copy_into(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.numel() == 0) return to;
  const bool up = !is_on_device(from);
  const bool down = !is_on_device(to);
  const std::string name = up ? "upload" : down ? "download" : "copy_";
  count_operator(name);
  if (!up) touch(from, false, name);
  if (!down) touch(to, true, name);
  const c10::impl::ExcludeDispatchKeyGuard plain(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  const at::Tensor source = up ? from : host_alias(from);
  if (down && non_blocking && is_pinned(to.const_data_ptr())) {
    // The bytes are taken now, in the order of the stream, but arrive only when the host waits.
    defer_until_waited_for(thread_state().stream, [to, bytes = source.clone()] {
      const c10::InferenceMode any_tensor;
      to.copy_(bytes);
    });
    return to;
  }
  if (down || (up && !non_blocking)) wait_for_current_stream("a blocking " + name);
  (down ? to : host_alias(to)).copy_(source);
  return to;
}

at::Tensor empty_in_format(c10::IntArrayRef shape, std::optional<at::ScalarType> type,
                           std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                           std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, &device_allocator(), kDeviceKeys,
                                   c10::dtype_or_default(type), format);
}

at::Tensor empty_with_strides(c10::IntArrayRef shape, c10::IntArrayRef strides,
                              std::optional<at::ScalarType> type,
                              std::optional<at::Layout> /*layout*/,
                              std::optional<at::Device> device, std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, &device_allocator(), kDeviceKeys,
                                           c10::dtype_or_default(type));
}

void record_on_stream(at::Tensor& tensor, at::Stream stream) {
  device_allocator().recordStream(tensor.storage().data_ptr(), stream);
}

// As with CUDA, `set_data` may move a parameter between the host and the device.
bool can_take_data_of(const at::Tensor& /*tensor*/, const at::Tensor& /*other*/) {
  return true;
}

// A generic kernel, made of other operators, would win over the fallback. A GPU has its own kernel
// wherever the CPU has, and also for convolutions and lists of tensors.
bool needs_naming(const c10::OperatorName& name) {
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  if (!op || !name.name.starts_with("aten::")) return false;
  if (name.name.starts_with("aten::_foreach_")) return !name.overload_name.ends_with("out");
  if (name.name == "aten::convolution" || name.name == "aten::_convolution" ||
      name.name == "aten::convolution_backward") {
    return name.overload_name.empty();
  }
  using enum c10::DispatchKey;
  return op->hasKernelForDispatchKey(CPU) &&
         (op->hasKernelForDispatchKey(CompositeExplicitAutograd) ||
          op->hasKernelForDispatchKey(CompositeExplicitAutogradNonFunctional) ||
          op->hasKernelForDispatchKey(CompositeImplicitAutograd));
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_take_data_of);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty_in_format);
  library.impl("empty_strided", empty_with_strides);
  library.impl("copy_", copy_into);
  library.impl("_has_compatible_shallow_copy_type", can_take_data_of);
  library.impl("record_stream", record_on_stream);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (!needs_naming(name)) continue;
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<&run_operator>());
  }
}

}  // namespace lockstep::standin
