#pragma once

#include <ATen/ATen.h>

#include <map>
#include <memory>
#include <string>

#include "pipeline/injector.h"
#include "support/files.h"
#include "support/golden.h"

namespace lockstep::testing {

/// Reads an injector from the inside of an inline table: `injector("type = 'pad', in = 'x', ...")`.
inline std::shared_ptr<Injector> injector(const std::string& table) {
  Node document = parse_toml("injector = {" + table + "}");
  Problems problems;
  std::shared_ptr<Injector> made;
  read_option(*document.find("injector"), Place{problems, ""}, made);
  problems.throw_if_any();
  return made;
}

inline State state_holding(const std::map<std::string, Value>& values) {
  State state;
  for (const auto& [key, value] : values) state.set(key, value);
  return state;
}

inline State inject(const std::string& table, State state, const Context& context = {}) {
  injector(table)->run(state, context);
  return state;
}

/// Runs an injector from "x" to "y"; `options` holds the rest of its table.
inline at::Tensor inject_one(const std::string& options, const at::Tensor& x,
                             const Context& context = {}) {
  return inject("in = 'x', out = 'y', " + options, state_holding({{"x", x}}), context).tensor("y");
}

/// Returns float64 0, 1, 2, ..., so that each element says where it came from.
inline at::Tensor numbered(at::IntArrayRef shape) {
  return at::arange(c10::multiply_integers(shape), at::kDouble).view(shape);
}

inline std::vector<double> elements(const at::Tensor& x) {
  const at::Tensor flat = x.to(at::kDouble).contiguous();
  return {flat.data_ptr<double>(), flat.data_ptr<double>() + flat.numel()};
}

}  // namespace lockstep::testing
