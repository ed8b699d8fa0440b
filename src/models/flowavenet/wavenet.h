#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "nn/module.h"

namespace lockstep::flowavenet {

struct WaveNetShape {
  int64_t inputs;
  int64_t outputs;
  int64_t conditions;  ///< Channels of the condition.
  int64_t width;
  int64_t layers;

  /// How many steps to either side an output depends on.
  int64_t reach() const { return int64_t{1} << layers; }
};

/// Views of a WaveNet's merged weight, or of its gradient. Matrices have a row an output, and the
/// columns of a convolution go tap by tap.
struct WaveNetWeights {
  WaveNetWeights(const at::Tensor& merged, const WaveNetShape& shape);

  struct Linear {
    at::Tensor weight;
    at::Tensor bias;
  };
  struct Layer {
    at::Tensor gates;  ///< [2 * width, 3 * width]: the filter's rows, then the gate's.
    at::Tensor skip;   ///< [width, width]
    Linear residual;   ///< Undefined in the last layer, where nothing reads it.
  };
  Linear front;
  Linear condition;  ///< Every layer's 2 * width rows. The bias includes that of `gates`.
  std::vector<Layer> layers;
  at::Tensor skip_bias;  ///< The sum of all layers' skip biases.
  Linear hidden;
  Linear output;  ///< The output layer includes the learned gain.
};

/// The non-causal WaveNet (van den Oord et al., 2016) of a coupling or a prior.
class WaveNet {
 public:
  /// The condition's column i is the channel `condition_order[i]` of the parameters (int32).
  WaveNet(const Scope& scope, const WaveNetShape& shape, const at::Tensor& condition_order);

  /// Takes [batch, inputs, time] to [batch, outputs, time]. `condition` is contiguous, and its
  /// memory is read as [batch, time, conditions].
  ///
  /// `condition` is replaced by an alias, for the next WaveNet to use. Their backward passes then
  /// add to one gradient in place, where autograd would allocate and add one each.
  at::Tensor forward(const at::Tensor& input, at::Tensor& condition) const;

  const WaveNetShape& shape() const { return shape_; }

 private:
  WaveNetShape shape_;
  const DerivedWeight* weight_;
};

/// Runs `WaveNet::forward` on the CPU, as one autograd node with a hand-written backward pass. It
/// keeps 3 * layers + 2 times the width for each time step, and writes the gradient of `merged` in
/// place (Note [gradients in place]). It has no second derivative.
at::Tensor fused_wavenet(const at::Tensor& input, at::Tensor& condition, const at::Tensor& merged,
                         const WaveNetShape& shape);

}  // namespace lockstep::flowavenet
