#include "pipeline/python_function.h"

namespace lockstep {

void PythonFunction::declare(Options& options) {
  code_.declare(options, "function", "The function, or a class to make with `args`.").required();
  options.add("in", in_, CallArguments::kDoc);
}

Value PythonFunction::call(const std::string& method, const State& state, const Context& context,
                           const Values& more) const {
  if (!function_) {
    function_ =
        std::make_unique<python::Object>("Function", Values{code_.text(), context.device.str()});
  }
  const std::map<std::string, Value> keywords = in_.keywords(state, context.step);
  Values arguments = {in_.positional(state, context.step),
                      Value::Dict(keywords.begin(), keywords.end()), context.step, context.training,
                      static_cast<int64_t>(context.key.bits())};
  arguments.insert(arguments.end(), more.begin(), more.end());
  return function_->call(method, arguments);
}

}  // namespace lockstep
