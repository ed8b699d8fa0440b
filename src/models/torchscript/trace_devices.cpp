#include "models/torchscript/trace_devices.h"

#include <torch/csrc/jit/ir/ir.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <unordered_set>

#include "models/torchscript/trace_faults.h"

namespace lockstep {
namespace {

namespace jit = torch::jit;
using NodeSet = std::unordered_set<const jit::Node*>;

bool holds_tensors(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), holds_tensors);
}

// Finds the operators that turn sizes and constants into numbers, such as `int(x.size(0) * 2)`. A
// trace computes those with tensors, and on an accelerator the host would wait for each.
NodeSet find_size_arithmetic(const std::vector<jit::Node*>& nodes) {
  NodeSet found;
  for (const jit::Node* node : nodes) {
    const auto is_free_of_data = [&](const jit::Value* input) {
      return !holds_tensors(input->type()) || found.contains(input->node());
    };
    const c10::Symbol kind = node->kind();
    const bool computes = kind.is_aten() || kind == c10::prim::Constant ||
                          kind == c10::prim::NumToTensor || kind == c10::prim::ListConstruct;
    if (computes && std::ranges::all_of(node->inputs(), is_free_of_data)) found.insert(node);
  }
  // An operator stays on the host only if its tensors lead to no operator on the device.
  const auto ends_on_host = [&](const jit::Use& use) { return found.contains(use.user); };
  for (const jit::Node* node : std::views::reverse(nodes)) {
    for (const jit::Value* output : node->outputs()) {
      const bool on_host = output->hasUses() && std::ranges::all_of(output->uses(), ends_on_host);
      if (holds_tensors(output->type()) && !on_host) found.erase(node);
    }
  }
  return found;
}

// Some operators take a CPU scalar beside a tensor of any device, as they take a Python number.
bool takes_host_scalars(const jit::Node& node) {
  constexpr std::array<std::string_view, 13> kOperators = {
      "add", "sub", "mul", "div", "floor_divide", "remainder", "pow",
      "eq",  "ne",  "lt",  "le",  "gt",           "ge"};
  std::string_view name = node.kind().toUnqualString();
  if (name.ends_with('_')) name.remove_suffix(1);
  return std::ranges::count(kOperators, name) > 0;
}

jit::Value* insert_move(jit::Value* tensor, at::Device device) {
  jit::Graph& graph = *tensor->owningGraph();
  return graph.insert(c10::aten::to, {tensor, graph.insertConstant(device)});
}

// Packing takes the sequences' lengths on the CPU, and unpacking gives them there.
void move_sequence_lengths(jit::Node* node, at::Device device) {
  if (node->kind() == c10::Symbol::aten("_pack_padded_sequence")) {
    const jit::WithInsertPoint before(node);
    node->replaceInput(1, insert_move(node->input(1), at::kCPU));
  } else if (node->kind() == c10::Symbol::aten("_pad_packed_sequence")) {
    const jit::WithInsertPoint after(node->next());
    jit::Value* moved = insert_move(node->output(1), device);
    node->output(1)->replaceAllUsesAfterNodeWith(moved->node(), moved);
  }
}

}  // namespace

void move_trace_to_device(const std::vector<jit::Node*>& nodes, at::Device device) {
  const NodeSet on_host = find_size_arithmetic(nodes);
  for (jit::Node* node : nodes) {
    const at::Device place = on_host.contains(node) ? at::Device(at::kCPU) : device;
    const jit::WithInsertPoint here(node);
    for (size_t i = 0; i < node->inputs().size(); ++i) {
      const jit::Value* input = node->input(i);
      const c10::TypeKind kind = input->type()->kind();
      if (kind != c10::TypeKind::TensorType && kind != c10::TypeKind::DeviceObjType) continue;
      const std::optional<c10::IValue> constant = jit::toIValue(input);
      c10::IValue moved;
      if (constant && constant->isDevice() && constant->toDevice() != place && is_traced(*node)) {
        moved = place;
      } else if (constant && constant->isTensor() && constant->toTensor().defined()) {
        const at::Tensor& tensor = constant->toTensor();
        const bool as_number = tensor.dim() == 0 && takes_host_scalars(*node);
        const at::Device wanted = as_number ? at::Device(at::kCPU) : place;
        if (tensor.device() != wanted) moved = tensor.to(wanted);
      }
      if (!moved.isNone()) node->replaceInput(i, node->owningGraph()->insertConstant(moved));
    }
    if (!device.is_cpu() && is_traced(*node)) move_sequence_lengths(node, device);
  }
}

}  // namespace lockstep
