// A loss that is a Python function.

#include <ATen/ATen.h>

#include <cmath>

#include "pipeline/loss.h"
#include "pipeline/python_function.h"

namespace lockstep {
namespace {

class PythonLoss final : public Loss {
 public:
  void declare(Options& o) override { function_.declare(o); }
  void validate() override { function_.validate(); }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return function_.inputs(); }

  Terms compute(const State& state, const Context& context) const override {
    const Values result = function_.call("loss", state, context).list();
    const at::Tensor& value = result[0].tensor();
    if (result.size() == 1) {
      if (value.numel() == 1) return {{value.reshape({}), Count::of(context.samples)}};
      const Count count = Count::of(value.numel());
      return {{count.divide(value.sum()), count}};
    }
    const Count count =
        result[1].is_number() ? Count{result[1].number()} : Count::sum_of(result[1].tensor());
    if (count.known < 0 || !std::isfinite(count.known))
      fail_input("{} returns the count {}, which must be 0 or more", function_.name(), count.known);
    return {{count.divide(value.sum()), count}};
  }

 private:
  PythonFunction function_;
};

}  // namespace

void add_python_loss(Registry<Loss>& all) {
  all.add<PythonLoss>("python", "Calls a Python function, which returns a mean or (sum, count).");
}

}  // namespace lockstep
