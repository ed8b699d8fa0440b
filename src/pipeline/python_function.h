#pragma once

#include <memory>
#include <string>
#include <vector>

#include "config/code.h"
#include "core/tensor/python.h"
#include "pipeline/arguments.h"
#include "pipeline/context.h"

namespace lockstep {

/// What Python injectors and losses share: the function and its arguments. Its other half is
/// python/lockstep/bridge/function.py.
class PythonFunction {
 public:
  void declare(Options& options);
  void validate() const { code_.validate("function"); }

  const std::string& name() const { return code_.reference; }
  std::vector<std::string> inputs() const { return in_.keys(); }

  /// Calls the function through `method` of the other half, which also gets `more`.
  Value call(const std::string& method, const State& state, const Context& context,
             const Values& more = {}) const;

 private:
  Code code_;
  CallArguments in_;
  mutable std::unique_ptr<python::Object> function_;  // Reading a recipe must run no code.
};

}  // namespace lockstep
