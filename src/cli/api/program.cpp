// Adds the networks of a user's own program to the registry.
#include <lockstep/program.h>

#include <algorithm>
#include <deque>

#include "cli/api/module_network.h"
#include "cli/command.h"
#include "core/log.h"
#include "models/architecture.h"

namespace lockstep {
namespace {

class OutsideOption final : public api::Option {
 public:
  explicit OutsideOption(lockstep::Option& option) : option_(&option) {}

  api::Option& required() override { return after(option_->required()); }
  api::Option& at_least(double bound) override { return after(option_->at_least(bound)); }
  api::Option& above(double bound) override { return after(option_->above(bound)); }
  api::Option& at_most(double bound) override { return after(option_->at_most(bound)); }
  api::Option& below(double bound) override { return after(option_->below(bound)); }
  api::Option& one_of(std::vector<std::string> names) override {
    return after(option_->one_of(std::move(names)));
  }

 private:
  api::Option& after(const lockstep::Option& /*changed*/) { return *this; }
  lockstep::Option* option_;
};

class OutsideOptions final : public api::Options {
 public:
  explicit OutsideOptions(lockstep::Options& options) : options_(&options) {}

 private:
  api::Option& add_member(std::string key, Member member, std::string help) override {
    if (std::ranges::count(options_->all(), key, &lockstep::Option::key) > 0)
      fail_input("the network's option '{}' is taken already; give it another name", key);
    const auto add = [&](auto* target) { return &options_->add(key, *target, help); };
    return added_.emplace_back(*std::visit(add, member));
  }

  lockstep::Options* options_;
  std::deque<OutsideOption> added_;
};

class OutsideArchitecture final : public Architecture {
 public:
  explicit OutsideArchitecture(const api::detail::NetworkType* type)
      : type_(type), builder_(type->make_builder()) {}

  void declare(Options& options) override {
    OutsideOptions outside(options);
    builder_->declare(outside);
  }
  void validate() override {
    as_input_error([this] { builder_->validate(); });
  }
  std::unique_ptr<Network> build(const Init& init) const override {
    return build_module_network(*type_, *builder_, init, aliases_);
  }

  // PyTorch saves a tied tensor under each of its names.
  bool ignores_key(const std::string& key) const override { return aliases_.contains(key); }

 private:
  const api::detail::NetworkType* type_;
  std::unique_ptr<api::detail::Builder> builder_;
  mutable Aliases aliases_;  // The ties are known once a module has been built.
};

void register_outside_network(const api::detail::NetworkType& type) {
  for (const auto& [name, method] : type.methods) {
    if (method.names.empty() || method.names.size() == method.types.size()) continue;
    fail("{}.{} takes {} argument(s), but {} are named; name all of them or none", type.name, name,
         method.types.size(), method.names.size());
  }
  Architecture::registry_to_extend().add<OutsideArchitecture>(type.name, type.summary, &type);
}

}  // namespace

int api::Program::run(int argc, const char* const* argv) const {
  try {
    for (const detail::NetworkType& type : networks_) register_outside_network(type);
  } catch (const Error& error) {
    log::write(log::Level::kError, error.what());
    return static_cast<int>(ExitCode::kBadInput);
  }
  return run_command_line(all_commands(), argc, argv);
}

}  // namespace lockstep
