// The masks of SpecAugment (Park et al., 2019).

#include <ATen/ATen.h>

#include "pipeline/injectors/common.h"
#include "pipeline/true_lengths.h"
#include "signal/constant_tensor.h"

namespace lockstep {
namespace {

// Returns bool [B, size], with `count` runs of true in each row, all within that row's length. A
// run is shorter than `widest`. `lengths` and `widest` are int64 [B], on one device.
at::Tensor draw_masked_runs(Key key, int64_t count, const at::Tensor& lengths,
                            const at::Tensor& widest, int64_t size) {
  std::vector<double> draws;
  for (int64_t b = 0; b < lengths.size(0); ++b) {
    Random random(key.fold(b));
    for (int64_t i = 0; i < 2 * count; ++i) draws.push_back(random.uniform());
  }
  const at::Tensor uniform = on_device(draws, lengths.device()).view({lengths.size(0), count, 2});
  const at::Tensor widths = uniform.narrow(2, 0, 1) * widest.view({-1, 1, 1});
  const at::Tensor starts = (uniform.narrow(2, 1, 1) * (lengths.view({-1, 1, 1}) - widths)).floor();
  const at::Tensor positions = at::arange(size, uniform.options());
  return positions.ge(starts).logical_and(positions.lt(starts + widths.floor())).any(1);
}

class SpecAugment final : public InOutInjector {
 public:
  void declare(Options& o) override {
    declare_keys(o, "Spectrograms [B, ..., bands, frames].");
    o.add("n_time_masks", time_masks_, "How many runs of frames are masked.")
        .at_least(0)
        .at_most(1000);
    o.add("time_mask_param", time_width_, "A run has fewer frames than this.")
        .required()
        .at_least(0);
    o.add("p", share_, "A run also has less than this share of the true frames, or of the bands.")
        .at_least(0)
        .at_most(1);
    o.add("n_freq_masks", band_masks_, "How many runs of bands are masked.")
        .at_least(0)
        .at_most(1000);
    o.add("freq_mask_param", band_width_, "A run has fewer bands than this.")
        .required()
        .at_least(0);
    o.add("zero_masking", zeros_, "Fills the masks with 0, and not with the sample's mean.");
    o.add("time_dim", time_dim_, "-1, or -2 for [B, ..., frames, bands].").at_least(-2).at_most(-1);
    o.add("lengths", lengths_.key,
          "The key of each sample's true frames; by default IN_length, or where its padding "
          "starts.");
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return lengths_.added_to({in_});
  }

  void run(State& state, const Context& context) const override {
    const at::Tensor x = state.tensor(in_);
    if (x.dim() < 3 || !x.is_floating_point() || x.numel() == 0)
      fail_shape(in_, x, "floats [B, ..., bands, frames]");
    if (!context.training) return state.alias(out_, in_);
    const int64_t time = x.dim() + time_dim_;
    const int64_t band = x.dim() - 3 - time_dim_;
    const Padding padding = state.padding(in_);
    if (padding.lengths().contains(band)) {
      fail_input("'{}' is {}, and has its frames in dimension {}; set time_dim = {}", in_,
                 Value(x).describe(), band, band - x.dim());
    }
    const at::Tensor frames = lengths_.along(state, in_, time);
    const at::Tensor bands = at::full({x.size(0)}, x.size(band), at::kLong);
    const auto widest = [&](const at::Tensor& sizes, int64_t limit) {
      return (sizes.to(at::kDouble) * share_).to(at::kLong).clamp_max(limit);
    };
    const at::Tensor in_time = draw_masked_runs(context.key.fold("time"), time_masks_, frames,
                                                widest(frames, time_width_), x.size(time));
    const at::Tensor in_bands = draw_masked_runs(context.key.fold("bands"), band_masks_, bands,
                                                 widest(bands, band_width_), x.size(band));
    const Padding true_part(time, frames, x.size(time));
    const at::Tensor masked =
        true_part.fill(along_dim(to_device_of(in_time, x), x, time)
                           .logical_or(along_dim(to_device_of(in_bands, x), x, band))
                           .expand(x.sizes()),
                       false);
    std::vector<int64_t> shape(x.dim(), 1);
    shape[0] = x.size(0);
    const auto means = [&] {
      return true_part.sample_means(at_least_float32(x)).to(x.scalar_type()).view(shape);
    };
    state.set(out_, zeros_ ? x.masked_fill(masked, 0) : at::where(masked, means(), x));
    state.set_padding(out_, padding.empty() ? true_part : padding);
  }

 private:
  int64_t time_masks_ = 2;
  int64_t time_width_ = 0;
  double share_ = 1;
  int64_t band_masks_ = 2;
  int64_t band_width_ = 0;
  bool zeros_ = false;
  int64_t time_dim_ = -1;
  TrueLengths lengths_;
};

}  // namespace

void register_spec_augment_injector(Registry<Injector>& all) {
  all.add<SpecAugment>("spec_augment",
                       "In training, masks runs of frames and of bands in each spectrogram.");
}

}  // namespace lockstep
