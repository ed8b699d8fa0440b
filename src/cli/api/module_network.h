#pragma once

#include <lockstep/program.h>

#include <memory>

#include "cli/api/module_state.h"
#include "nn/module.h"

namespace lockstep {

/// Builds a user's torch::nn::Module, shows it to the engine, and adds its ties to `aliases`.
/// `type` must outlive the result.
std::unique_ptr<Network> build_module_network(const api::detail::NetworkType& type,
                                              const api::detail::Builder& builder, const Init& init,
                                              Aliases& aliases);

}  // namespace lockstep
