// A network whose code and first weights are a TorchScript file.
#include <c10/util/ScopeExit.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/passes/autocast.h>
#include <torch/csrc/jit/runtime/interpreter.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/version.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/log.h"
#include "core/text.h"
#include "models/file_architecture.h"
#include "models/host_generator.h"
#include "models/torchscript/errors.h"
#include "models/torchscript/graphs.h"
#include "models/torchscript/state.h"
#include "models/torchscript/values.h"

namespace lockstep {
namespace {

// What python/lockstep/script adds to the archive: the facts that TorchScript drops.
constexpr const char* kExporterNotes = "lockstep.json";
constexpr int kExporterNotesVersion = 1;

constexpr const char* kHowToSave =
    "make it in Python with torch.jit.script(model).save(\"model.pt\") or "
    "lockstep.script.export(model, \"model.pt\", example), and name it as the network's 'file'";

struct ScriptOptions {
  ModelFile file;
  DictKeys dict_keys;
  std::string convolutions = "pytorch";
};

struct ScriptArchive {
  torch::jit::Module module;
  std::set<std::string> unsaved;
  bool modes_checked = false;  // The exporter has compared both modes with the eager module.
};

ScriptArchive load_script_archive(const fs::path& file, at::Device device) {
  std::error_code error;
  if (!fs::is_regular_file(file, error))
    fail_input("there is no model file {}; {}", file.string(), kHowToSave);
  // The file is read first, so that a failing disk is not taken for a bad archive.
  std::istringstream bytes(read_file(file));
  ScriptArchive archive;
  torch::jit::ExtraFilesMap extra = {{kExporterNotes, ""}};
  try {
    archive.module = torch::jit::load(bytes, device, extra);
  } catch (const std::exception& failure) {
    if (is_machine_failure(failure)) throw;
    fail_input("LibTorch {} cannot load {}: {}; {}", TORCH_VERSION, file.string(),
               explain_load_failure(message_of(failure)), kHowToSave);
  }
  if (extra[kExporterNotes].empty()) return archive;
  try {
    const auto notes = nlohmann::json::parse(extra[kExporterNotes]);
    if (const int version = notes.at("version"); version > kExporterNotesVersion) {
      fail_input("{} is in version {} of the exporter's format, and this lockstep reads up to {}",
                 file.string(), version, kExporterNotesVersion);
    }
    notes.at("unsaved").get_to(archive.unsaved);
    archive.modes_checked = true;
  } catch (const nlohmann::json::exception&) {
    fail_input("the {} in {} is malformed; export the model again", kExporterNotes, file.string());
  }
  return archive;
}

class ScriptNetwork final : public Network, public NamedResults {
 public:
  ScriptNetwork(const ScriptOptions& options, const ScriptArchive& archive,
                const at::TensorOptions& tensors)
      : module_(archive.module),
        dict_keys_(options.dict_keys),
        device_(tensors.device()),
        modes_checked_(archive.modes_checked),
        layer_stuck_in_eval_(find_layer_traced_in_eval(*module_._ivalue())),
        state_(
            module_._ivalue(),
            prepare_graphs(module_._ivalue(),
                           {.device = device_, .channels_last = options.convolutions != "pytorch"}),
            archive.unsaved, tensors) {
    // Autocast then acts on each operator as it runs, as in Python, and not through a rewrite.
    torch::jit::setAutocastMode(false);
    check_dict_keys();
  }

  NamedTensors parameters() const override { return state_.parameters(); }
  NamedTensors buffers() const override { return state_.buffers(); }
  void set_training(bool training) override { state_.set_training(training); }
  const StateDictNames& names() const { return state_.names(); }

  std::vector<std::string> methods() const override {
    std::vector<std::string> names;
    for (const auto& method : module_.get_methods()) {
      if (!method.name().starts_with("__"))
        names.insert(method.name() == "forward" ? names.begin() : names.end(), method.name());
    }
    return names;
  }

  std::vector<std::string> argument_names(const std::string& method) const override {
    std::vector<std::string> names;
    for (const c10::Argument& argument : at::ArrayRef(schema(method).arguments()).slice(1))
      names.push_back(argument.name());
    return names;
  }

  Values call(const std::string& method, const Values& arguments) override {
    return call_choosing(method, arguments, {});
  }

  Values call_choosing(const std::string& method, const Values& arguments,
                       const ResultChoice& choice) override {
    const std::vector<c10::IValue> inputs =
        script_arguments(schema(method), arguments, dict_keys_, device_);
    const MethodEffects& effects = effects_of(method);
    refuse_faults_of_trace(effects);
    // TorchScript's optimiser rewrites a method after its first calls. The bits would then depend
    // on how many calls this process has made, and so on the ranks and on resumes.
    const torch::jit::GraphOptimizerEnabledGuard unoptimized(false);
    seed_host_generator_like(device_);
    const auto restore = c10::make_scope_exit([this] { state_.restore(); });
    state_.begin_call(effects);
    c10::IValue returned;
    try {
      returned = interpret(method, inputs, /*keep_error_type=*/true);
    } catch (const std::exception& error) {
      if (is_machine_failure(error) || dynamic_cast<const Error*>(&error) != nullptr) throw;
      const std::string message = with_users_line(message_of(error), method, inputs);
      // A plain `c10::Error` may also be a failing library's. Any other is about the values.
      TORCH_CHECK(typeid(error) != typeid(c10::Error), message);
      TORCH_CHECK_VALUE(false, message);
    }
    state_.commit_call(effects);
    return script_results(returned, choice);
  }

 private:
  // The interpreter either lets an error pass with its type, or replaces it with a
  // `std::runtime_error` that has the Python traceback.
  c10::IValue interpret(const std::string& method, std::vector<c10::IValue> inputs,
                        bool keep_error_type) {
    bool& flag = FLAGS_torch_jit_enable_rethrow_caught_exception;
    const auto put_back = c10::make_scope_exit(
        [&flag, before = std::exchange(flag, keep_error_type)] { flag = before; });
    // Calling the module, unlike its method, also runs its hooks.
    return method == "forward" ? module_(std::move(inputs))
                               : module_.get_method(method)(std::move(inputs));
  }

  // Repeats a call that failed with `cause`, to learn where it failed.
  std::string with_users_line(const std::string& cause, const std::string& method,
                              const std::vector<c10::IValue>& inputs) {
    state_.restore();
    state_.begin_call(effects_of(method));
    try {
      interpret(method, inputs, /*keep_error_type=*/false);
    } catch (const std::exception& error) {
      const std::string again = message_of(error);
      if (again.find(cause) != std::string::npos) return shorten_script_error(again);
    }
    return cause;
  }

  const MethodEffects& effects_of(const std::string& method) {
    const auto known = effects_.find(method);
    if (known != effects_.end()) return known->second;
    return effects_[method] = find_effects(module_._ivalue(), method);
  }

  void refuse_faults_of_trace(const MethodEffects& effects) const {
    refuse_trace_fault(effects.trace.changed_constant);
    if (modes_checked_) return;
    refuse_trace_fault(effects.trace.stuck_in_training);
    if (!state_.training()) return;
    refuse_trace_fault(effects.trace.stuck_in_eval);
    refuse_trace_fault(layer_stuck_in_eval_);
  }

  const c10::FunctionSchema& schema(const std::string& method) const {
    return module_.get_method(method).function().getSchema();
  }

  void check_dict_keys() const {
    std::vector<std::string> all;
    for (const std::string& method : methods()) {
      for (std::string& name : argument_names(method)) all.push_back(std::move(name));
    }
    for (const auto& [name, keys] : dict_keys_) {
      if (std::ranges::count(all, name) == 0)
        fail_input("dict_keys: no method has an argument '{}'; {}", name, suggest(name, all));
    }
  }

  torch::jit::Module module_;
  DictKeys dict_keys_;
  at::Device device_;
  bool modes_checked_;
  std::string layer_stuck_in_eval_;  // It must be found before `state_` sets the modes.
  ScriptState state_;
  std::map<std::string, MethodEffects> effects_;
};

class ScriptArchitecture final : public FileArchitecture, ScriptOptions {
 public:
  void declare(Options& o) override {
    // A resume compares the file's contents, and not its path.
    o.add("file", file.path,
          "The module, as `torch.jit.save` or `lockstep.script.export` wrote it.")
        .required()
        .on_resume(OnResume::kFree);
    o.add("copied_from", file.copied_from,
          "Written by a run, whose `file` is its own copy: where the original was.")
        .on_resume(OnResume::kFree);
    o.add("dict_keys", dict_keys,
          "For each argument that is a dict, its keys: a call passes a list of their values.")
        .on_resume(OnResume::kAccept);
    o.add("convolutions", convolutions,
          "Keeps maps in the layout that PyTorch would; or channels-last, which \"winograd\" means "
          "too.")
        .one_of({"pytorch", "channels_last", "winograd"})
        .on_resume(OnResume::kAccept);
  }

  std::unique_ptr<Network> build(const Init& init) const override { return load(init.options); }

  ModelFile& model_file() override { return file; }
  bool ignores_key(const std::string& key) const override { return names().aliases.contains(key); }
  bool omits_key(const std::string& key) const override { return names().omitted.contains(key); }

  NamedTensors as_state_dict(NamedTensors state) const override {
    for (const auto& [alias, first] : names().aliases) {
      const auto found = std::ranges::find(state, first, &NamedTensor::name);
      if (found != state.end()) state.push_back({alias, found->tensor});
    }
    for (const auto& [name, tensor] : state) {
      if (!names().numbers.contains(name)) continue;
      log::info("A state_dict holds no plain numbers; after loading it, set {} = {}", name,
                tensor.scalar_type() == at::kBool ? (tensor.item<bool>() ? "True" : "False")
                                                  : fmt::format("{}", tensor.item<double>()));
    }
    std::erase_if(state, [&](const NamedTensor& entry) { return omits_key(entry.name); });
    return state;
  }

 private:
  std::unique_ptr<ScriptNetwork> load(const at::TensorOptions& tensors) const {
    auto network =
        std::make_unique<ScriptNetwork>(static_cast<const ScriptOptions&>(*this),
                                        load_script_archive(file.path, tensors.device()), tensors);
    names_ = network->names();
    return network;
  }

  const StateDictNames& names() const {
    if (!names_) load(at::dtype(at::kFloat));
    return *names_;  // NOLINT(bugprone-unchecked-optional-access)
  }

  mutable std::optional<StateDictNames> names_;
};

}  // namespace

void add_torchscript(Registry<Architecture>& all) {
  all.add<ScriptArchitecture>(
      "torchscript",
      "A PyTorch module, scripted or traced. It starts from the weights in its file, and a "
      "parameter that needs no gradient there is frozen.");
}

}  // namespace lockstep
