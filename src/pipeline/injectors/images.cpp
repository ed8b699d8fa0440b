// Injectors for pictures that draw nothing at random.

#include <ATen/ATen.h>

#include <array>
#include <cmath>

#include "pipeline/injectors/common.h"
#include "pipeline/injectors/interpolation.h"

namespace lockstep {
namespace {

class GreyInjector final : public UnaryInjector {
 public:
  void declare(Options& o) override {
    UnaryInjector::declare(o);
    o.add("luma", luma_, "Weighs red, green and blue as BT.601 does, instead of equally.");
  }

 private:
  at::Tensor apply(const at::Tensor& x, const Context& /*context*/) const override {
    if (x.dim() < 2 || !x.is_floating_point()) fail_shape(in_, x, "floats [B, C, ...]");
    if (!luma_) return x.mean(1, /*keepdim=*/true).expand_as(x).contiguous();
    if (x.size(1) != 3) fail_shape(in_, x, "RGB, [B, 3, ...], for luma");
    const std::vector<at::Tensor> rgb = x.split(1, 1);
    return (rgb[0] * 0.299).add(rgb[1], 0.587).add(rgb[2], 0.114).expand_as(x).contiguous();
  }

  bool luma_ = false;
};

class InterpolateInjector final : public UnaryInjector {
 public:
  void declare(Options& o) override {
    UnaryInjector::declare(o);
    o.add("scale_factor", factors_, "One factor, or one for each dimension; sizes round down.")
        .above(0)
        .at_most(1e6);
    o.add("size", size_, "Or else one new size, or one for each dimension after C.").at_least(1);
    o.add("mode", resize_.mode, "As in PyTorch.").required().one_of(Interpolation::modes());
    o.add("antialias", resize_.antialias, "Widens a bilinear or bicubic filter when shrinking.");
  }
  void validate() override {
    if (factors_.empty() == size_.empty()) fail_input("give exactly one of scale_factor and size");
    if (resize_.antialias && !resize_.can_antialias()) {
      fail_option("antialias", "needs the mode \"bilinear\" or \"bicubic\", but it is \"{}\"",
                  resize_.mode);
    }
  }

 private:
  bool keeps_sample_rate() const override { return false; }

  at::Tensor apply(const at::Tensor& x, const Context& /*context*/) const override {
    if (x.dim() < 3 || x.dim() > 5) fail_shape(in_, x, "[B, C] and one to three more dimensions");
    if (factors_.empty()) return resize_(in_, x, for_each_dimension(size_, x));
    const std::vector<double> factors = for_each_dimension(factors_, x);
    std::vector<int64_t> size;
    for (const double factor : factors) {
      const auto old = static_cast<double>(x.size(2 + std::ssize(size)));
      size.push_back(static_cast<int64_t>(std::floor(old * factor)));
      if (size.back() == 0) fail_shape(in_, x, fmt::format("large enough to scale by {}", factor));
    }
    return resize_(in_, x, size, factors);
  }

  template <class T>
  std::vector<T> for_each_dimension(const std::vector<T>& values, const at::Tensor& x) const {
    if (values.size() == 1) return std::vector<T>(x.dim() - 2, values.front());
    if (std::ssize(values) != x.dim() - 2) {
      fail_shape(in_, x, fmt::format("[B, C] and the {} listed dimensions", values.size()));
    }
    return values;
  }

  std::vector<double> factors_;
  std::vector<int64_t> size_;
  Interpolation resize_;
};

class ImagePatch final : public InOutInjector {
 public:
  void declare(Options& o) override {
    declare_keys(o, "Pictures [B, C, H, W].",
                 "Gets the top left patch, beside OUT_top_left, OUT_top_right, OUT_bottom_left and "
                 "OUT_bottom_right. Outside training, all five get the whole picture.");
    o.add("patch_size", side_, "The side of a patch.").required().at_least(1);
    o.add("resize", resize_, "Then resizes each to this side, by nearest neighbour.").at_least(1);
  }
  std::vector<std::string> outputs() const override {
    std::vector<std::string> keys = {out_};
    for (const char* corner : kCorners) keys.push_back(out_ + corner);
    return keys;
  }

  void run(State& state, const Context& context) const override {
    const at::Tensor x = state.tensor(in_);
    if (x.dim() != 4) fail_shape(in_, x, "[B, C, H, W]");
    if (context.training && side_ > std::min(x.size(2), x.size(3))) {
      fail_shape(in_, x, fmt::format("at least patch_size ({}) high and wide", side_));
    }
    const State before = state;
    for (size_t i = 0; i < kCorners.size(); ++i) {
      at::Tensor patch = x;
      if (context.training) {
        patch = x.narrow(2, i < 2 ? 0 : -side_, side_).narrow(3, i % 2 == 0 ? 0 : -side_, side_);
      }
      if (resize_) patch = Interpolation{"nearest"}(in_, patch, {*resize_, *resize_});
      state.set(out_ + kCorners[i], patch);
      if (context.training)
        lose_padding(state, out_ + kCorners[i], before, in_, "image_patch cut from a corner");
      if (i == 0) state.alias(out_, out_ + kCorners[i]);
    }
  }

 private:
  static constexpr std::array kCorners = {"_top_left", "_top_right", "_bottom_left",
                                          "_bottom_right"};
  int64_t side_ = 1;
  std::optional<int64_t> resize_;
};

class SrDiffs final : public Injector {
 public:
  void declare(Options& o) override {
    o.add("mode", mode_, "Takes the residual hq - lq, or adds one back.")
        .required()
        .one_of({"produce_diff", "recombine"});
    o.add("lq", lq_, "The poor pictures, already enlarged.").required();
    o.add("hq", hq_, "The good pictures; for recombine, the residual.").required();
    o.add("out", out_, "Gets the channels of lq and the residual; for recombine, their sum.")
        .required();
    o.add("diff", diff_, "For produce_diff: gets the residual.");
    o.add("include_combined", with_hq_, "For produce_diff: appends the channels of hq to out.");
  }
  void validate() override {
    if (mode_ == "recombine") {
      if (diff_.empty() && !with_hq_) return;
      fail_option(with_hq_ ? "include_combined" : "diff", "means nothing in mode \"recombine\"");
    }
    if (diff_.empty() || diff_ == out_) {
      fail_option("diff", "must name a key of its own in mode \"produce_diff\"");
    }
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return {lq_, hq_}; }
  std::vector<std::string> outputs() const override {
    return diff_.empty() ? std::vector{out_} : std::vector{out_, diff_};
  }

  void run(State& state, const Context& /*context*/) const override {
    const std::vector<at::Tensor> pair = matching_tensors(state, {lq_, hq_});
    if (pair[0].dim() < 2) fail_shape(lq_, pair[0], "[B, C, ...]");
    if (mode_ == "recombine") return state.set(out_, pair[0] + pair[1]);
    std::vector<at::Tensor> channels = {pair[0], pair[1] - pair[0]};
    if (with_hq_) channels.push_back(pair[1]);
    state.set(diff_, channels[1]);
    state.set(out_, at::cat(channels, 1));
  }

 private:
  std::string mode_;
  std::string lq_;
  std::string hq_;
  std::string out_;
  std::string diff_;
  bool with_hq_ = false;
};

}  // namespace

void register_image_injectors(Registry<Injector>& all) {
  all.add<GreyInjector>("grey", "Sets every channel to the mean of the channels.");
  all.add<InterpolateInjector>("interpolate", "Resizes, as PyTorch's interpolate does.");
  all.add<ImagePatch>("image_patch", "Cuts a square from each corner.");
  all.add<SrDiffs>("sr_diffs", "Turns pictures into a residual on an enlargement, or back.");
}

}  // namespace lockstep
