#include "pipeline/losses/ctc_paths.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>

#include <limits>

#include "pipeline/injectors/common.h"

// A path goes through the S = 2L + 1 states blank, label 1, blank, ..., label L, blank.
namespace lockstep {
namespace {

constexpr double kImpossible = -std::numeric_limits<double>::infinity();

// Returns [B, T + 1, S + 2]. Element [b, t, s + 2] is the log-probability that the first t frames
// end in state s. `emitted` [B, T, S] scores each of the `states` [B, S] in each frame.
at::Tensor sum_paths_forward(const at::Tensor& emitted, const at::Tensor& states) {
  const int64_t count = states.size(1);
  // A path may jump over a blank, unless the labels on both sides of it are the same.
  const at::Tensor jump = at::zeros(states.sizes(), emitted.options())
                              .masked_fill_(states.eq(states.roll(2, 1)), kImpossible);
  const at::Tensor sums =
      at::full({emitted.size(1) + 1, emitted.size(0), count + 2}, kImpossible, emitted.options());
  sums[0].select(1, 2).fill_(0);
  const at::Tensor same = sums.narrow(2, 2, count);
  const at::Tensor one_before = sums.narrow(2, 1, count);
  const at::Tensor two_before = sums.narrow(2, 0, count);
  for (int64_t t = 0; t < emitted.size(1); ++t) {
    at::Tensor next = same[t + 1];
    at::add_out(next, at::logaddexp(at::logaddexp(same[t], one_before[t]), two_before[t] + jump),
                emitted.select(1, t));
  }
  return sums.transpose(0, 1);
}

// Returns int64 [B, size]: the positions that turn each row's first `lengths` elements round.
at::Tensor reversing_positions(const at::Tensor& lengths, int64_t size) {
  return (lengths.unsqueeze(1) - 1 - at::arange(size, lengths.options())).clamp_min(0);
}

}  // namespace

at::Tensor ctc_without_waiting(const CtcBatch& batch) {
  const int64_t samples = batch.labels.size(0);
  const at::Tensor states =
      at::full({samples, (2 * batch.labels.size(1)) + 1}, batch.blank, batch.labels.options());
  states.slice(1, 1, std::nullopt, 2).copy_(batch.labels);
  const at::Tensor true_states = (2 * batch.lengths) + 1;
  const at::Tensor emitted = gather_per_sample(batch.log_probabilities, 2, states);
  const bool needs_gradient = emitted.requires_grad();

  at::Tensor likelihood;
  at::Tensor occupancy;  // The chance that a path of the labels is in each state at each frame.
  {
    const c10::NoGradGuard no_grad;
    const at::Tensor frame_order = reversing_positions(batch.frames, emitted.size(1));
    const at::Tensor state_order = reversing_positions(true_states, states.size(1));
    const auto reversed = [&](const at::Tensor& x) {
      return gather_per_sample(gather_per_sample(x, 1, frame_order), 2, state_order);
    };
    // The backward sums are the forward sums of the reversed samples, so one loop finds both.
    const at::Tensor sums =
        needs_gradient ? sum_paths_forward(at::cat({emitted, reversed(emitted)}),
                                           at::cat({states, states.gather(1, state_order)}))
                       : sum_paths_forward(emitted, states);
    const at::Tensor last =
        gather_per_sample(sums.narrow(0, 0, samples), 1, batch.frames.unsqueeze(1));
    likelihood =
        last.squeeze(1).gather(1, at::stack({true_states, true_states + 1}, 1)).logsumexp(1);
    if (needs_gradient) {
      const std::vector<at::Tensor> halves = sums.slice(1, 1).slice(2, 2).chunk(2);
      const at::Tensor through = Padding(2, true_states, states.size(1))
                                     .fill(halves[0] + reversed(halves[1]) - emitted, kImpossible);
      occupancy = Padding(1, batch.frames, emitted.size(1))
                      .fill(through.softmax(2))
                      .masked_fill(likelihood.isneginf().view({-1, 1, 1}), 0);
    }
  }
  at::Tensor losses = likelihood.neg().masked_fill(likelihood.isneginf(), 0);
  if (!needs_gradient) return losses;
  const at::Tensor slope = (occupancy * emitted).sum({1, 2});
  return losses - (slope - slope.detach());
}

}  // namespace lockstep
