// An injector that is a Python function.

#include "pipeline/injectors/common.h"
#include "pipeline/python_function.h"

namespace lockstep {
namespace {

class PythonInjector final : public Injector {
 public:
  void declare(Options& o) override {
    function_.declare(o);
    o.add("out", out_, CallOutputs::kDoc).required();
  }
  void validate() override { function_.validate(); }

  std::vector<std::string> inputs(int64_t /*step*/) const override { return function_.inputs(); }
  std::vector<std::string> outputs() const override { return out_.keys.names; }

  void run(State& state, const Context& context) const override {
    const std::vector<std::string>& names = out_.choice.names;
    const Value results = function_.call(
        "inject", state, context, {Values(names.begin(), names.end()), out_.choice.always_by_name});
    out_.keys.assign(state, results.list(), function_.name());
  }

 private:
  PythonFunction function_;
  CallOutputs out_;
};

}  // namespace

void register_python_injector(Registry<Injector>& all) {
  all.add<PythonInjector>("python", "Calls a Python function.");
}

}  // namespace lockstep
