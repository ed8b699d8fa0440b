#include "models/torchscript/effects.h"

#include <ATen/core/class_type.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/ir.h>

#include <unordered_map>

namespace lockstep {
namespace {

namespace jit = torch::jit;

// What is known of a value in the code, without running it.
struct Provenance {
  ScriptObject module;                  // The module that the value certainly is, if any.
  std::set<ClassAttribute> attributes;  // The attributes that the value may alias.
  bool constant = false;                // Whether the value may alias a tensor constant.
  std::vector<Provenance> items;        // The items of a tuple, if they are certain.

  void add(const Provenance& other) {
    attributes.insert(other.attributes.begin(), other.attributes.end());
    constant |= other.constant;
  }
};

c10::ClassTypePtr module_class_of(const jit::Value* value) {
  c10::ClassTypePtr type = value->type()->cast<c10::ClassType>();
  return type && type->is_module() ? type : nullptr;
}

bool is_tensor_attribute(const ClassAttribute& attribute) {
  const auto& owner = attribute.first->expectRef<c10::ClassType>();
  return owner.getAttribute(attribute.second)->kind() == c10::TypeKind::TensorType;
}

// Follows one call of one function, in the order in which it would run.
class EffectWalk {
 public:
  explicit EffectWalk(MethodEffects& effects) : effects_(effects) {}

  Provenance function(jit::Function& callee, const std::vector<Provenance>& arguments) {
    const jit::GraphFunction* code = jit::tryToGraphFunction(callee);
    return code != nullptr ? graph(*code->graph(), arguments) : Provenance();
  }

 private:
  Provenance graph(const jit::Graph& code, const std::vector<Provenance>& arguments) {
    for (size_t i = 0; i < std::min(arguments.size(), code.inputs().size()); ++i)
      known_[code.inputs()[i]] = arguments[i];
    block(*code.block());
    return code.outputs().empty() ? Provenance() : known_[code.outputs()[0]];
  }

  void block(const jit::Block& body) {
    for (const jit::Node* node : body.nodes()) visit(*node);
  }

  void visit(const jit::Node& node) {
    const c10::Symbol kind = node.kind();
    if (kind == c10::prim::GetAttr) return get_attribute(node);
    if (kind == c10::prim::SetAttr) return set_attribute(node);
    if (kind == c10::prim::If) return branch(node);
    if (kind == c10::prim::Loop) return loop(node);
    if (kind == c10::prim::CallMethod || kind == c10::prim::CallFunction) return call(node);
    if (!kind.is_prim() && node.maybeSchema() != nullptr) return apply_operator(node);
    if (kind == c10::prim::TupleUnpack && !known_[node.input()].items.empty()) {
      const std::vector<Provenance>& items = known_[node.input()].items;
      for (size_t i = 0; i < items.size(); ++i) known_[node.output(i)] = items[i];
      return;
    }
    Provenance made;
    if (kind == c10::prim::TupleConstruct) made.items = arguments_of(node);
    if (node.hasAttribute(c10::attr::Subgraph))
      made.add(EffectWalk(effects_).graph(*node.g(c10::attr::Subgraph), arguments_of(node)));
    // What remains packs, unpacks or casts its inputs.
    for (const jit::Value* input : node.inputs()) made.add(known_[input]);
    made.constant |= kind == c10::prim::Constant && node.output()->type()->cast<c10::TensorType>();
    for (const jit::Value* output : node.outputs()) known_[output] = made;
  }

  void get_attribute(const jit::Node& node) {
    const Provenance owner = known_[node.input()];
    const c10::ClassTypePtr type = module_class_of(node.input());
    Provenance& made = known_[node.output()];
    if (!type) return made.add(owner);  // A plain object counts as one value, as a list does.
    const std::string& name = node.s(c10::attr::name);
    if (!effects_.overwritten.contains({owner.module.get(), name}))
      effects_.read.emplace(type.get(), name);
    if (owner.module && owner.module->getAttr(name).isModule()) {
      made.module = owner.module->getAttr(name).toObject();
    } else {
      made.attributes.emplace(type.get(), name);
    }
  }

  void set_attribute(const jit::Node& node) {
    const Provenance& owner = known_[node.input(0)];
    if (owner.module) effects_.overwritten.emplace(owner.module.get(), node.s(c10::attr::name));
    if (!module_class_of(node.input(0))) write(node, node.input(0));
  }

  void branch(const jit::Node& node) {
    std::set<ModuleAttribute> first = effects_.overwritten;
    block(*node.blocks()[0]);
    std::swap(first, effects_.overwritten);
    block(*node.blocks()[1]);
    std::erase_if(effects_.overwritten, [&](const auto& one) { return !first.contains(one); });
    for (const jit::Block* side : node.blocks()) {
      for (size_t i = 0; i < node.outputs().size(); ++i)
        known_[node.output(i)].add(known_[side->outputs()[i]]);
    }
  }

  // The values that a loop carries come after its count and its condition.
  void loop(const jit::Node& node) {
    const jit::Block& body = *node.blocks()[0];
    for (size_t i = 0; i < node.outputs().size(); ++i) {
      known_[body.inputs()[i + 1]].add(known_[node.input(i + 2)]);
      known_[node.output(i)].add(known_[node.input(i + 2)]);
    }
    std::set<ModuleAttribute> before = effects_.overwritten;
    block(body);
    effects_.overwritten = std::move(before);  // The body may never run.
    for (size_t i = 0; i < node.outputs().size(); ++i)
      known_[node.output(i)].add(known_[body.outputs()[i + 1]]);
  }

  void call(const jit::Node& node) {
    std::vector<Provenance> arguments = arguments_of(node);
    jit::Function* callee = nullptr;
    if (node.kind() == c10::prim::CallFunction) {
      callee = node.input(0)->type()->expectRef<c10::FunctionType>().function();
      arguments.erase(arguments.begin());
    } else if (const auto type = arguments[0].module
                                     ? arguments[0].module->type()
                                     : node.input(0)->type()->cast<c10::ClassType>()) {
      callee = type->findMethod(node.s(c10::attr::name));
    }
    if (callee == nullptr) {
      effects_.opaque = true;
      return;
    }
    known_[node.output()] = EffectWalk(effects_).function(*callee, arguments);
  }

  void apply_operator(const jit::Node& node) {
    note_fixed_mode(node, effects_.trace);
    const c10::FunctionSchema& schema = node.schema();
    for (size_t i = 0; i < std::min(schema.arguments().size(), node.inputs().size()); ++i) {
      const c10::Argument& argument = schema.arguments()[i];
      if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
        write(node, node.input(i));
      } else if (argument.name() == "running_mean" || argument.name() == "running_var") {
        // The norms change these, although their schemas do not say so.
        const auto& statistics = known_[node.input(i)].attributes;
        effects_.mutated.insert(statistics.begin(), statistics.end());
      }
    }
    const bool is_view = !schema.returns().empty() && schema.returns()[0].alias_info() != nullptr;
    if (!is_view || node.inputs().empty()) return;
    for (const jit::Value* output : node.outputs()) known_[output].add(known_[node.input(0)]);
  }

  // Appending to a list that holds a tensor changes the list, and not the tensor.
  void write(const jit::Node& node, const jit::Value* target) {
    const bool to_tensor = target->type()->kind() == c10::TypeKind::TensorType;
    for (const ClassAttribute& attribute : known_[target].attributes) {
      if (to_tensor || !is_tensor_attribute(attribute)) effects_.mutated.insert(attribute);
    }
    if (to_tensor && known_[target].constant) note_changed_constant(node, effects_.trace);
  }

  std::vector<Provenance> arguments_of(const jit::Node& node) {
    std::vector<Provenance> arguments;
    for (const jit::Value* input : node.inputs()) arguments.push_back(known_[input]);
    return arguments;
  }

  MethodEffects& effects_;
  std::unordered_map<const jit::Value*, Provenance> known_;
};

}  // namespace

MethodEffects find_effects(const ScriptObject& module, const std::string& method) {
  const c10::ClassTypePtr type = module->type();
  std::vector<jit::Function*> functions = {&type->getMethod(method)};
  if (method == "forward") {
    const auto& before = type->getForwardPreHooks();
    const auto& after = type->getForwardHooks();
    functions.insert(functions.begin(), before.begin(), before.end());
    functions.insert(functions.end(), after.begin(), after.end());
  }
  MethodEffects effects{.method = method};
  for (jit::Function* function : functions)
    EffectWalk(effects).function(*function, {Provenance{.module = module}});
  return effects;
}

}  // namespace lockstep
