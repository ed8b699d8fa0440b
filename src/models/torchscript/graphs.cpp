#include "models/torchscript/graphs.h"

#include <torch/csrc/jit/api/compilation_unit.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir.h>

#include "models/torchscript/convolutions.h"
#include "models/torchscript/trace_devices.h"

namespace lockstep {
namespace {

namespace jit = torch::jit;

void list_script_nodes(jit::Block* block, std::vector<jit::Node*>& nodes) {
  for (jit::Node* node : block->nodes()) {
    nodes.push_back(node);
    for (jit::Block* inner : node->blocks()) list_script_nodes(inner, nodes);
    if (node->hasAttribute(c10::attr::Subgraph))  // The function of a `torch.jit.fork`.
      list_script_nodes(node->g(c10::attr::Subgraph)->block(), nodes);
  }
}

void replace_script_node(jit::Node* node, const char* name,
                         const std::vector<jit::Value*>& inputs) {
  jit::Node* other = node->owningGraph()->create(c10::Symbol::fromQualString(name), inputs);
  other->copyMetadata(node)->insertBefore(node);
  other->output()->copyMetadata(node->output());
  node->output()->replaceAllUsesWith(other->output());
  node->destroy();
}

void use_channels_last(jit::Node* node) {
  const auto first_inputs = [&](size_t count) { return node->inputs().slice(0, count).vec(); };
  const auto takes_list = [&](size_t i) {
    return node->input(i)->type()->kind() == c10::TypeKind::ListType;
  };
  if (node->kind() == c10::aten::conv2d && takes_list(4)) {  // A string padding is left alone.
    replace_script_node(node, "lockstep::conv2d", first_inputs(7));
  } else if (node->kind() == c10::aten::_convolution) {
    replace_script_node(node, "lockstep::_convolution", first_inputs(9));
  } else if (node->kind() == c10::aten::view && takes_list(1)) {
    replace_script_node(node, "aten::reshape", node->inputs().vec());
  }
}

// `weight.data` has a version counter of its own, which would hide a write to the parameter.
bool hides_writes_to_parameter(const jit::Node& node) {
  if (node.kind() != c10::Symbol::prim("data")) return false;
  const jit::Node* source = node.input()->node();
  if (source->kind() != c10::prim::GetAttr) return false;
  const auto owner = source->input()->type()->cast<c10::ClassType>();
  return owner && owner->is_module() &&
         owner->is_parameter(owner->getAttributeSlot(source->s(c10::attr::name)));
}

}  // namespace

AssignedAttributes prepare_graphs(const ScriptObject& module, const GraphChanges& changes) {
  if (changes.channels_last) register_script_convolutions();
  AssignedAttributes assigned;
  for (jit::Function* function : module->compilation_unit()->get_functions()) {
    jit::GraphFunction* code = jit::tryToGraphFunction(*function);
    if (code == nullptr) continue;
    code->ensure_defined();
    std::vector<jit::Node*> nodes;
    list_script_nodes(code->graph()->block(), nodes);
    move_trace_to_device(nodes, changes.device);
    for (jit::Node* node : nodes) {
      if (node->kind() == c10::prim::SetAttr && function->name() != "__setstate__")
        assigned.emplace(node->input(0)->type().get(), node->s(c10::attr::name));
      if (hides_writes_to_parameter(*node)) {
        replace_script_node(node, "aten::detach", node->inputs().vec());
      } else if (changes.channels_last) {
        use_channels_last(node);
      }
    }
  }
  return assigned;
}

}  // namespace lockstep
