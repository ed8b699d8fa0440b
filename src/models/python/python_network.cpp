#include "models/python/python_network.h"

#include "config/code.h"
#include "core/tensor/noise.h"
#include "models/architecture.h"

namespace lockstep {
namespace {

class PythonArchitecture final : public Architecture {
 public:
  void declare(Options& o) override {
    code_.declare(o, "factory", "Returns the `torch.nn.Module`.");
    o.add("compile", compile_,
          "True runs `forward` through `torch.compile`, and \"blocks\" each of its blocks.")
        .on_resume(OnResume::kAccept);
    o.add("given", given_, "`lockstep.train` sets this for a module that it is given.")
        .on_resume(OnResume::kFree);
  }
  void validate() override {
    if (!given_ || !code_.reference.empty()) code_.validate("factory");
    if (compile_.as<bool>() == nullptr && compile_.text() != "\"blocks\"")
      fail_option("compile", "must be true, false or \"blocks\", but is {}", compile_.text());
  }

  bool has_own_weights() const override { return true; }
  std::unique_ptr<Network> build(const Init& init) const override {
    const bool* whole = compile_.as<bool>();
    const char* compiled = whole == nullptr ? "blocks" : *whole ? "whole" : "";
    return std::make_unique<PythonNetwork>(
        Values{code_.text(), init.name, static_cast<int64_t>(init.key.bits()),
               at::empty({0}, init.options), init.is_average, compiled},
        init.options.device());
  }

 private:
  struct Compile : Node {
    Compile() : Node(false) {}
    static std::string type_name() { return "boolean or \"blocks\""; }
    void read(const Node& node, const Place& /*place*/) { data = node.data; }
    std::optional<Node> show() const { return Node(data); }
  };

  Code code_;
  Compile compile_;
  bool given_ = false;
};

}  // namespace

PythonNetwork::PythonNetwork(const Values& arguments, at::Device device)
    : module_("Network", arguments),
      device_(device),
      parameters_(named_tensors(module_.call("parameters"))),
      buffers_(named_tensors(module_.call("buffers"))) {}

std::map<std::string, std::string> PythonNetwork::aliases() const {
  const Value table = module_.call("aliases");
  std::map<std::string, std::string> keys;
  for (const auto& [alias, key] : table.dict()) keys[alias] = key.string();
  return keys;
}

std::vector<std::string> PythonNetwork::argument_names(const std::string& method) const {
  module_.call("check_method", {method});
  return {};
}

Values PythonNetwork::call(const std::string& method, const Values& arguments) {
  return call_choosing(method, arguments, {});
}

Values PythonNetwork::call_choosing(const std::string& method, const Values& arguments,
                                    const ResultChoice& choice) {
  return module_
      .call("call", {method, arguments, Values(choice.names.begin(), choice.names.end()),
                     choice.always_by_name, training_, Recomputation::is_active(),
                     default_generator_seed(device_)})
      .list();
}

std::vector<at::Tensor> PythonNetwork::all_tensors() const {
  return module_.call("all_tensors").tensors();
}

std::string PythonNetwork::layout() const {
  return module_.call("layout").string();
}

bool PythonNetwork::can_be_rebuilt() const {
  return module_.call("can_be_rebuilt").flag();
}

void add_python_network(Registry<Architecture>& all) {
  all.add<PythonArchitecture>("python", "Any `torch.nn.Module`, run by Python as it is.");
}

}  // namespace lockstep
