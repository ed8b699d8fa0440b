#pragma once

// AesFA (Kwon, Kim, Lin, Yoo and Cha, AAAI 2024): style transfer by two encoders and a decoder.
//
// A content code is the list (high [B, C, H/4, W/4], low [B, C', H/8, W/8], height, width), where H
// and W are the picture's height and width, padded. A style code is (high, low), each [B, C, k, k].

#include "models/aesfa/octave.h"
#include "models/architecture.h"

namespace lockstep::aesfa {

inline constexpr double kSlope = 0.01;  ///< The slope of every leaky ReLU.

/// The options on which the three networks must agree.
class Shape : public Architecture {
 public:
  int64_t channels = 64;
  double alpha = 0.5;
  int64_t style_kernel = 3;
  std::string start = "uniform";

  void declare(Options& options) override;
  void validate() override;
  /// The bands of a layer that is `factor` times as wide as the first.
  OctaveWidths widths(int64_t factor) const {
    return OctaveWidths::split(factor * channels, alpha);
  }

 protected:
  /// A new network, with its random weights changed as `start` says.
  std::unique_ptr<Network> started(std::unique_ptr<Network> network) const;
};

/// Methods, all of pictures: `forward` gives the content code, `style` the style code, and
/// `features` the list of both bands after each of its two stages, and the style code.
struct EncoderOptions : Shape {
  std::unique_ptr<Network> build(const Init& init) const override;
};

/// `forward(content, style, low_style, high_gain, low_gain)` gives pictures; all but the first two
/// arguments are optional. `bands` gives those pictures, then each band's own.
struct DecoderOptions : Shape {
  std::unique_ptr<Network> build(const Init& init) const override;
};

}  // namespace lockstep::aesfa
