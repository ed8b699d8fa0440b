#include "engine/batch_losses.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include "comm/backward_pass.h"
#include "engine/fault_origin.h"

namespace lockstep {

void BatchLosses::compute(const Runner& runner, Key key, Communicator& comm) {
  RECORD_USER_SCOPE("batch losses");
  keys_.join(&comm);
  const Pass pass{.when = when_, .key = key, .samples = keys_.samples()};
  result_ = runner.run_batch_losses(phase_, keys_.state(), pass);
  Runner::add_losses(phase_, pass, result_);

  WantedLeaves wanted(keys_.tensors());
  std::optional<BackwardPass> backward;
  try {
    backward.emplace(result_.total, wanted);
  } catch (const InputError&) {
    backward.reset();  // It took a Python parameter for a stray one, which would mislead here.
  }
  if (!backward || backward->reaches_others()) {
    fail_input(
        "{}: a loss with scope = \"batch\" uses a parameter that is not among its keys, which "
        "would get no gradient; apply it in the network, or return it if a scalar",
        phase_.where);
  }
  // The reducer takes the mean over the micro-batches, whose parts must add up.
  const auto scale = static_cast<double>(keys_.micro_batches());
  watch_backward_pass(phase_.where, comm.device(), /*worked_before=*/when_.step > 0, [&] {
    backward->run(scale, [&](int leaf, const at::Tensor& gradient) {
      if (gradient.defined()) gradients_.push_back({wanted.tensors[leaf].name, gradient});
    });
  });
  result_.detach();
}

void BatchLosses::add_to(PhaseResult& result, int64_t number, const State& state,
                         PassObserver* observer) const {
  for (const PhaseResult::Reported& metric : result_.metrics) {
    if (observer != nullptr) observer->after_metric(metric.name, metric.term.mean);
    result.metrics.push_back({metric.name, metric.term, /*is_of_batch=*/true});
  }
  result.refusals.insert(result.refusals.end(), result_.refusals.begin(), result_.refusals.end());
  if (!result_.total.defined()) return;
  result.total = result.total.defined() ? result.total + result_.total : result_.total;
  for (const auto& [key, whole] : gradients_) {
    const at::Tensor& value = state.tensor(key);
    if (!value.requires_grad()) continue;
    const at::Tensor gradient = keys_.part_of(whole, key, number);
    if (gradient.sizes() != value.sizes()) {
      fail_input(
          "{}: '{}' was {} and is {} when its micro-batch runs again; draw random numbers "
          "only from the generators of torch, numpy and random",
          phase_.where, key, format_shape(gradient.sizes()), format_shape(value.sizes()));
    }
    // This is zero, even beside a masked score of minus infinity, but has the wanted gradient.
    const at::Tensor zeros = (value - value.detach()).masked_fill(value.detach().isinf(), 0);
    result.total = result.total + (zeros * gradient).sum();
  }
}

}  // namespace lockstep
