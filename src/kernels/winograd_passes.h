#pragma once

// The passes of a 3x3 convolution by Winograd's method, which autograd does not see. They are
// private to this folder. Maps are channels-last, and all numbers of channels are multiples of
// `kernels::kChannelUnit`.

#include <optional>
#include <vector>

#include "kernels/image_window.h"
#include "kernels/kernel_choice.h"
#include "kernels/winograd_planes.h"

namespace lockstep {

/// Shows a convolution's inputs, or their gradients, side by side.
class InputWindows {
 public:
  InputWindows(at::TensorList maps, const std::vector<int64_t>& upsampled, Border border) {
    for (size_t i = 0; i < maps.size(); ++i) windows_.emplace_back(maps[i], border, upsampled[i]);
  }

  template <class Transform>
  void each(Transform transform, const kernels::Tiles& tiles, const PlaneStack& points) const {
    int64_t column = 0;
    for (const ImageWindow& window : windows_) {
      transform(window(), tiles, points.from_column(column));
      column += window.maps().size(1);
    }
  }

 private:
  std::vector<ImageWindow> windows_;
};

/// Writes the convolution of `inputs` with `weight` [out, in, 3, 3] to `output`.
void winograd_forward(const InputWindows& inputs, const at::Tensor& weight,
                      const kernels::Finish& finish, const at::Tensor& output);

/// One backward pass. The optional fields are absent where no gradient needs them.
struct WinogradBackward {
  at::Tensor weight;
  ImageWindow gradient;
  at::Tensor output;  ///< It is read only if the slope is not 1.
  double slope = 1;
  std::optional<InputWindows> inputs;
  at::Tensor weight_gradient;  ///< Contiguous. It is overwritten if there are `inputs`.
  std::optional<InputWindows> input_gradients;  ///< They are added to.

  /// Returns the gradient of the bias.
  at::Tensor run() const;
};

}  // namespace lockstep
