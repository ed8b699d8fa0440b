#include <ATen/ATen.h>

#include <numeric>

#include "models/aesfa/adaptive.h"
#include "models/aesfa/aesfa.h"
#include "models/pictures.h"

namespace lockstep::aesfa {
namespace {

/// Gives each band the style of the same band of a style code.
class AdaptiveStage {
 public:
  AdaptiveStage(const Scope& scope, const Shape& shape, int64_t factor)
      : high_(scope, "h", shape, factor, &OctaveWidths::high),
        low_(scope, "l", shape, factor, &OctaveWidths::low),
        depthwise_(scope / "OctConv", shape.widths(factor), {.slope = kSlope}) {}

  Octaves operator()(Octaves x, const Octaves& style) const {
    x.high = high_.conv(std::move(x.high), high_.predictor(style.high));
    x.low = low_.conv(std::move(x.low), low_.predictor(style.low));
    return depthwise_(x);
  }

 private:
  struct Band {
    Band(const Scope& scope, const std::string& suffix, const Shape& shape, int64_t factor,
         int64_t OctaveWidths::* band)
        : predictor(scope / ("kernelPredictor_" + suffix),
                    {.style = shape.widths(4).*band,
                     .channels = shape.widths(factor).*band,
                     .group = std::gcd(4 / factor, shape.widths(factor).*band),
                     .kernel = shape.style_kernel}),
          conv(scope / ("AdaConv_" + suffix), shape.widths(factor).*band, kSlope) {}
    KernelPredictor predictor;
    AdaptiveConv conv;
  };

  Band high_;
  Band low_;
  DepthwiseOctaveConv depthwise_;
};

/// The arguments of a call, checked.
struct Request {
  Request(Values arguments, OctaveWidths widths) : widths_(widths) {
    if (arguments.size() < 2 || arguments.size() > 5) {
      fail_input(
          "takes a content code and a style code, then perhaps low_style, high_gain and low_gain, "
          "but was given {}",
          Value(arguments).describe());
    }
    arguments.resize(5);
    content = bands_of(arguments[0], 4, "content", "forward");
    height = arguments[0].list()[2].integer();
    width = arguments[0].list()[3].integer();
    style = style_of(arguments[1], "style");
    if (!arguments[2].is_none()) style.low = style_of(arguments[2], "low_style").low;
    if (!arguments[3].is_none()) high_gain = arguments[3].number();
    if (!arguments[4].is_none()) low_gain = arguments[4].number();
  }

  Octaves content;
  int64_t height;
  int64_t width;
  Octaves style;
  double high_gain = 1;
  double low_gain = 1;

 private:
  Octaves bands_of(const Value& code, size_t items, const char* name, const char* method) const {
    const auto has_band = [&](size_t index, int64_t channels) {
      const Value& band = code.list()[index];
      return band.is_tensor() && band.tensor().dim() == 4 && band.tensor().size(1) == channels;
    };
    if (!code.is_list() || code.list().size() != items || !has_band(0, widths_.high) ||
        !has_band(1, widths_.low)) {
      fail_input(
          "'{}' must be a code with bands of {} and {} channels, but is {}; make it with the "
          "method '{}' of an aesfa_encoder that has the decoder's options",
          name, widths_.high, widths_.low, code.describe(), method);
    }
    return {code.list()[0].tensor(), code.list()[1].tensor()};
  }

  Octaves style_of(const Value& code, const char* name) const {
    Octaves bands = bands_of(code, 2, name, "style");
    if (const int64_t count = bands.high.size(0); count != 1 && count != content.high.size(0)) {
      fail_input("'{}' must hold one style, or one for each of the {} contents, but holds {}", name,
                 content.high.size(0), count);
    }
    return bands;
  }

  OctaveWidths widths_;
};

class Decoder final : public NativeNetwork {
 public:
  Decoder(const Shape& shape, const Init& init)
      : NativeNetwork(init),
        code_widths_(shape.widths(4)),
        scale_(init.options),
        doublings_{{Scope(*this), shape, 1}, {Scope(*this), shape, 2}},
        adapt_(Scope(*this) / "AdaOctConv3_1", shape, 1),
        last_(Scope(*this) / "OctConv3_2", shape.widths(1), shape.channels / 2, 1),
        colours_(Scope(*this) / "conv4", {3, shape.channels / 2, 1, 1}, {}) {}

  std::vector<std::string> methods() const override { return {"forward", "bands"}; }
  std::vector<std::string> argument_names(const std::string& /*method*/) const override {
    return {"content", "style", "low_style", "high_gain", "low_gain"};
  }

  Values call(const std::string& method, const Values& arguments) override {
    const Request request(arguments, code_widths_);
    Octaves x = request.content;
    for (const Doubling& doubling : doublings_) {
      x = doubling.adapt(std::move(x), request.style);
      x = doubling.narrow(x);
      x = doubling.enlarge(x);
    }
    const auto [high, low] =
        last_(adapt_(std::move(x), request.style), colours_.weight().flatten(1));
    const auto picture = [&](const at::Tensor& sum) {
      const at::Tensor kept = sum.narrow(2, 0, request.height).narrow(3, 0, request.width);
      return scale_.restore(kept.contiguous() + colours_.bias().view({3, 1, 1}));
    };
    Values results{picture(high.mul(request.high_gain).add(low, request.low_gain))};
    if (method == "bands") results.insert(results.end(), {picture(high), picture(low)});
    return results;
  }

 private:
  /// Stage `number`, counted from 1, doubles the size and halves the channels.
  struct Doubling {
    Doubling(const Scope& scope, const Shape& shape, int64_t number)
        : adapt(scope / fmt::format("AdaOctConv{}_1", number), shape, 4 / number),
          narrow(scope / fmt::format("OctConv{}_2", number), shape.widths(4 / number),
                 shape.widths(2 / number), {.kernel = 1}),
          enlarge(scope / fmt::format("oct_conv_aftup_{}", number), shape.widths(2 / number),
                  shape.widths(2 / number), 3) {}
    AdaptiveStage adapt;
    OctaveConv narrow;
    UpsamplingOctaveConv enlarge;
  };

  OctaveWidths code_widths_;
  ImageNetScale scale_;
  std::vector<Doubling> doublings_;
  AdaptiveStage adapt_;
  LastOctaveConv last_;
  WeightAndBias colours_;
};

}  // namespace

std::unique_ptr<Network> DecoderOptions::build(const Init& init) const {
  return started(std::make_unique<Decoder>(*this, init));
}

}  // namespace lockstep::aesfa
