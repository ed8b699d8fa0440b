#pragma once

// A trace records one call in one mode. This finds what that has fixed for good.

#include <ATen/core/ivalue.h>

#include <string>

namespace torch::jit {
struct Node;
}

namespace lockstep {

/// The first fault of each kind in a method, as a phrase for `refuse_trace_fault`; "" for none.
struct TraceFaults {
  std::string stuck_in_training;  ///< Dropout, a norm or a draw that eval mode cannot switch off.
  std::string stuck_in_eval;      ///< Dropout or a norm that training mode cannot switch on.
  std::string changed_constant;   ///< A write to a tensor that the trace took for a constant.
};

/// Says whether tracing recorded this operator, and not scripting. One file may hold both kinds.
bool is_traced(const torch::jit::Node& node);

/// These record the fault of `node`, an ATen operator with a schema, unless one is known already.
void note_fixed_mode(const torch::jit::Node& node, TraceFaults& faults);
void note_changed_constant(const torch::jit::Node& node, TraceFaults& faults);

/// Names a layer whose training-mode code leaves no operator in a trace made in eval mode, such as
/// stochastic depth, or returns "". The module's modes must be as they were loaded.
std::string find_layer_traced_in_eval(const c10::ivalue::Object& module,
                                      const std::string& path = "");

/// Throws an `InputError` that says how to save the model instead, unless `fault` is empty.
void refuse_trace_fault(const std::string& fault);

}  // namespace lockstep
