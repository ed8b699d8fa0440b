#include "models/torchscript/trace_faults.h"

#include <ATen/core/class_type.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir.h>

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"
#include "models/torchscript/errors.h"

namespace lockstep {
namespace {

namespace jit = torch::jit;

// Names an operator and its source, as in "dropout (net.py:14)".
std::string describe_traced(const jit::Node& node) {
  const auto original = node.sourceRange().findSourceRangeThatGenerated();
  const std::string line =
      original && original->source() ? users_line_in_trace(original->text().str()) : "";
  return node.kind().toUnqualString() + (line.empty() ? "" : " (" + printable(line) + ")");
}

// Returns the constant that the operator is given for the first of these arguments that it has.
std::optional<c10::IValue> constant_argument(const jit::Node& node,
                                             std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const std::optional<int> index = node.schema().argumentIndexWithName(name))
      return jit::toIValue(node.input(*index));
  }
  return std::nullopt;
}

// Says whether the operator computes the same in both modes, as dropout does at a rate of 0.
bool is_alike_in_both_modes(const jit::Node& node) {
  if (const std::optional<int> index = node.schema().argumentIndexWithName("running_mean"))
    return node.input(*index)->mustBeNone();
  const auto rate = constant_argument(node, {"p", "dropout", "dropout_p"});
  return rate && rate->isDouble() && rate->toDouble() == 0;
}

bool reads_its_mode(const jit::Block& block) {
  for (const jit::Node* node : block.nodes()) {
    if (node->kind() == c10::prim::GetAttr && node->s(c10::attr::name) == "training") return true;
    for (const jit::Block* inner : node->blocks()) {
      if (reads_its_mode(*inner)) return true;
    }
  }
  return false;
}

// Scripting loses no branch. A method without operators may be a trace of the identity.
bool is_scripted(const jit::Graph& code) {
  bool has_operators = false;
  for (const jit::Node* node : code.nodes()) {
    if (!node->kind().is_aten()) continue;
    if (is_traced(*node)) return false;
    has_operators = true;
  }
  return has_operators;
}

bool has_lost_training_code(const c10::ivalue::Object& module) {
  constexpr std::array kLayers = {"StochasticDepth", "DropPath", "LayerDrop", "MultiheadAttention",
                                  "SpectralNorm"};
  const c10::ClassTypePtr type = module.type();
  const std::string name = type->name() ? type->name()->name() : "";
  const bool has_modes =
      type->hasAttribute("weight_u") ||  // Spectral norm, as a hook.
      std::ranges::any_of(kLayers, [&](const char* part) { return name.find(part) != name.npos; });
  if (!has_modes || !type->hasAttribute("training") || module.getAttr("training").toBool())
    return false;
  return std::ranges::none_of(type->methods(), [](jit::Function* method) {
    const jit::GraphFunction* code = jit::tryToGraphFunction(*method);
    return code != nullptr &&
           (reads_its_mode(*code->graph()->block()) || is_scripted(*code->graph()));
  });
}

}  // namespace

// A traced operator's source is the whole of a Python stack, and a scripted one's is a part of a
// function. A file without sources gives no reason to trust it.
bool is_traced(const jit::Node& node) {
  const auto original = node.sourceRange().findSourceRangeThatGenerated();
  return !original || original->start() == 0;
}

void note_fixed_mode(const jit::Node& node, TraceFaults& faults) {
  const auto mode = constant_argument(node, {"train", "training", "use_input_stats"});
  const bool has_mode = mode && mode->isBool();
  const bool draws =
      std::ranges::count(node.getOperator().getTags(), at::Tag::nondeterministic_seeded) > 0;
  if ((!has_mode && !draws) || is_alike_in_both_modes(node) || !is_traced(node)) return;
  std::string& fault =
      has_mode && !mode->toBool() ? faults.stuck_in_eval : faults.stuck_in_training;
  if (!fault.empty()) return;
  if (has_mode) {
    const bool drops = node.schema().argumentIndexWithName("dropout").has_value();
    fault = fmt::format("fixed {}{} in {}", drops ? "the dropout of " : "", describe_traced(node),
                        mode->toBool() ? "training mode, for validation and inference too"
                                       : "eval mode, for training too");
  } else {
    fault = fmt::format(
        "draws random numbers in {}, and does not show whether that is meant for training alone, "
        "as dropout is, or for inference too",
        describe_traced(node));
  }
}

void note_changed_constant(const jit::Node& node, TraceFaults& faults) {
  if (!faults.changed_constant.empty()) return;
  faults.changed_constant = fmt::format(
      "took a tensor for a constant, but {} changes it in place, and no checkpoint would hold it; "
      "if it is state, make it a buffer with register_buffer",
      describe_traced(node));
}

std::string find_layer_traced_in_eval(const c10::ivalue::Object& module, const std::string& path) {
  const c10::ClassTypePtr type = module.type();
  if (has_lost_training_code(module)) {
    return fmt::format("fixed the {} '{}' in eval mode, without any dropout or update of training",
                       type->name()->name(), path.empty() ? "self" : path);
  }
  for (size_t i = 0; i < type->numAttributes(); ++i) {
    if (!module.getSlot(i).isModule()) continue;
    const std::string inner = (path.empty() ? "" : path + '.') + type->getAttributeName(i);
    std::string found = find_layer_traced_in_eval(module.getSlot(i).toObjectRef(), inner);
    if (!found.empty()) return found;
  }
  return "";
}

void refuse_trace_fault(const std::string& fault) {
  if (fault.empty()) return;
  fail_input(
      "the model is a trace that {}. Save it with torch.jit.script, or with "
      "lockstep.script.export, which checks both modes",
      fault);
}

}  // namespace lockstep
