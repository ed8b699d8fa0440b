#pragma once

// All that differs between the versions of LibTorch that lockstep builds against. Each difference
// is found from LibTorch's own declarations, so that no list of versions needs keeping.

#include <c10/core/Event.h>
#include <torch/csrc/autograd/function.h>
#include <torch/version.h>

#include <memory>
#include <type_traits>
#include <utility>

static_assert(TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 210,
              "lockstep needs PyTorch 2.10 or later");

namespace lockstep {

/// Owns a node of an autograd graph: a `std::shared_ptr` in 2.10, a `c10::intrusive_ptr` in 2.16.
using AutogradNodePtr = decltype(torch::autograd::Edge::function);

/// Returns the flag of an event that records its time.
template <class Flag = c10::EventFlag>
constexpr Flag timed_event_flag() {
  if constexpr (requires { Flag::TIMING; }) {
    return Flag::TIMING;
  } else {
    return Flag::BACKEND_DEFAULT;
  }
}

/// Makes a node of a class derived from `torch::autograd::Node`. The result converts to
/// `AutogradNodePtr`.
template <class Derived, class... Arguments>
auto make_autograd_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<AutogradNodePtr, std::shared_ptr<torch::autograd::Node>>) {
    // LibTorch's deleter frees a long chain of nodes without recursion. It is named without its
    // namespace, so that versions which lack it never look it up.
    return std::shared_ptr<Derived>(new Derived(std::forward<Arguments>(arguments)...),
                                    [](Derived* node) { deleteNode(node); });
  } else {
    return c10::make_intrusive<Derived>(std::forward<Arguments>(arguments)...);
  }
}

}  // namespace lockstep
