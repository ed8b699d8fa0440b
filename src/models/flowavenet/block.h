#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/flowavenet/act_norm.h"
#include "models/flowavenet/config.h"
#include "models/flowavenet/upsampler.h"
#include "models/flowavenet/wavenet.h"

namespace lockstep::flowavenet {

/// These take [batch, channels, time] to [batch, 2 * channels, time / 2], and back.
at::Tensor squeeze_time(const at::Tensor& x);
at::Tensor unsqueeze_time(const at::Tensor& x);

/// A micro-batch on its way from audio to noise.
struct Encoding {
  at::Tensor x;  ///< [batch, channels, time]
  Condition condition;
  /// Scalars, summed over the batch: the flows' log-determinants, and the priors' -ln(sigma).
  std::vector<at::Tensor> log_determinants;
  std::vector<at::Tensor> log_precisions;
  std::vector<at::Tensor> noise;  ///< What each split set aside, standardised by its prior.
};

/// An ActNorm, a coupling, and a swap of the channels' halves.
class Flow {
 public:
  /// `half` is the half of the condition that it reads, in the given order.
  Flow(const Scope& scope, const Config& config, int64_t channels, int64_t half,
       const at::Tensor& condition_order);

  void forward(Encoding& state) const;
  at::Tensor inverse(const at::Tensor& y, Condition& condition) const;

  const ActNorm& act_norm() const { return act_norm_; }
  int64_t reach() const { return coupling_.shape().reach(); }

 private:
  ActNorm act_norm_;
  WaveNet coupling_;
  bool affine_;
  int64_t half_;
};

/// A squeeze, some flows, and perhaps a split.
class Block {
 public:
  /// `channels` counts the audio's after the squeeze.
  Block(const Scope& scope, const Config& config, int64_t index, int64_t channels);

  void forward(Encoding& state) const;
  /// Runs `forward` on every micro-batch, setting each ActNorm just before it is first used.
  void initialize(std::vector<Encoding>& states, const SumOverMicroBatches& sum,
                  const std::vector<std::string>& loaded) const;
  /// A block that splits also takes the last tensor of `noise`.
  at::Tensor inverse(at::Tensor y, std::vector<at::Tensor>& noise, Condition& condition) const;

  bool splits() const { return prior_.has_value(); }
  /// How many of its own time steps to either side an output depends on.
  int64_t reach() const;

 private:
  void split(Encoding& state) const;
  /// The mean and log deviation of the half that leaves, given the half that stays.
  std::vector<at::Tensor> prior(const at::Tensor& kept, const Condition& condition) const;

  std::vector<Flow> flows_;
  std::optional<WaveNet> prior_;
  int64_t first_half_;  // The condition's first half, after this block's swaps.
};

}  // namespace lockstep::flowavenet
