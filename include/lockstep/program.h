#pragma once

// lockstep's whole command line, with networks of your own:
//
//   int main(int argc, char** argv) {
//     lockstep::api::Program program;
//     program.add_network<ConvNet>("convnet", "A small classifier.");
//     return program.run(argc, argv);
//   }
//
// Nothing in the namespace `detail` is part of the interface.

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>
#include <lockstep/options.h>
#include <torch/nn/module.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep::api {
namespace detail {

struct Method {
  std::vector<c10::TypePtr> types;
  std::vector<std::string> names;
  std::function<c10::IValue(torch::nn::Module&, const std::vector<c10::IValue>&)> call;
};

template <class Module, class... Args, class Pointer>
Method make_method(Pointer pointer, std::vector<std::string> names) {
  const auto call = [pointer](torch::nn::Module& module, const std::vector<c10::IValue>& given) {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return c10::IValue((dynamic_cast<Module&>(module).*pointer)(given[I].template to<Args>()...));
    }(std::index_sequence_for<Args...>());
  };
  return {{c10::getTypePtrCopy<Args>()...}, std::move(names), call};
}

/// Holds a module's options, and builds the module from them.
struct Builder {
  virtual ~Builder() = default;
  virtual void declare(Options& /*options*/) {}
  virtual void validate() const {}
  virtual std::shared_ptr<torch::nn::Module> build() const = 0;
};

template <class Module>
struct BuilderOf final : Builder {
  std::shared_ptr<torch::nn::Module> build() const override { return std::make_shared<Module>(); }
};

template <class Module>
  requires requires { typename Module::Config; }
struct BuilderOf<Module> final : Builder {
  void declare(Options& options) override { config.declare(options); }
  void validate() const override {
    if constexpr (requires { config.validate(); }) config.validate();
  }
  std::shared_ptr<torch::nn::Module> build() const override {
    return std::make_shared<Module>(config);
  }
  mutable typename Module::Config config{};  // It is mutable so that `validate` may lack const.
};

struct NetworkType {
  std::string name;
  std::string summary;
  std::function<std::unique_ptr<Builder>()> make_builder;
  std::map<std::string, Method> methods;
};

}  // namespace detail

/// Names the member functions of a network that recipes may call. Valid while its `Program` is.
///
/// Arguments and results are tensors, int64_t, double, bool and std::string, and any std::optional,
/// std::vector, std::tuple or c10::Dict<std::string, T> of those. A returned tuple or vector counts
/// as several results, and a returned dict is matched to the recipe's `out` by name. A call may
/// change buffers in place and draw from the default generator. A module that keeps any other state
/// is refused; to find out, a method's first call in training mode follows two trial calls.
template <class Module>
class Methods {
 public:
  /// `arguments` names all of them, for recipes that pass some by name, or none.
  template <class Result, class Owner, class... Args>
  Methods& method(const std::string& name, Result (Owner::*pointer)(Args...),
                  std::vector<std::string> arguments = {}) {
    return add<Args...>(name, pointer, std::move(arguments));
  }
  template <class Result, class Owner, class... Args>
  Methods& method(const std::string& name, Result (Owner::*pointer)(Args...) const,
                  std::vector<std::string> arguments = {}) {
    return add<Args...>(name, pointer, std::move(arguments));
  }

 private:
  friend class Program;
  explicit Methods(detail::NetworkType& type) : type_(&type) {}

  template <class... Args, class Pointer>
  Methods& add(const std::string& name, Pointer pointer, std::vector<std::string> arguments) {
    type_->methods[name] =
        detail::make_method<Module, std::decay_t<Args>...>(pointer, std::move(arguments));
    return *this;
  }

  detail::NetworkType* type_;
};

class Program {
 public:
  /// Lets a recipe say `type = "name"`, and call the module's `forward`.
  ///
  /// A module with options has a struct `Config`, and a constructor that takes one. `Config` has
  /// `void declare(Options&)`, and may have `void validate()` for rules that span options. That,
  /// the constructor and the methods refuse bad input with TORCH_CHECK or std::invalid_argument.
  ///
  /// The module is made on the CPU, with the default generator seeded from `run.seed`, and then
  /// moved. It may be made several times. It knows nothing of ranks.
  template <class Module>
    requires std::is_base_of_v<torch::nn::Module, Module>
  Methods<Module> add_network(std::string name, std::string summary) {
    networks_.push_back({std::move(name),
                         std::move(summary),
                         [] { return std::make_unique<detail::BuilderOf<Module>>(); },
                         {}});
    Methods<Module> methods(networks_.back());
    if constexpr (requires { &Module::forward; }) methods.method("forward", &Module::forward);
    return methods;
  }

  /// Runs the command, reports any error and returns the exit code. Call it once in a process.
  int run(int argc, const char* const* argv) const;

 private:
  std::deque<detail::NetworkType> networks_;
};

}  // namespace lockstep::api
