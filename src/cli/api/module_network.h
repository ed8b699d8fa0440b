#pragma once

#include <lockstep/program.h>

#include <memory>

#include "cli/api/module_state.h"
#include "nn/module.h"

namespace lockstep {

/// Runs a user's code. Its std::invalid_argument or failed TORCH_CHECK becomes an `InputError`.
void as_input_error(const std::function<void()>& users_code);

/// Builds a user's torch::nn::Module, wraps it as a `Network`, and adds its ties to `aliases`.
/// `type` must outlive the result.
std::unique_ptr<Network> build_module_network(const api::detail::NetworkType& type,
                                              const api::detail::Builder& builder, const Init& init,
                                              Aliases& aliases);

}  // namespace lockstep
