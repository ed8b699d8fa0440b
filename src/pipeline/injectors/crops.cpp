// Injectors that cut or move each picture at random.

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "pipeline/injectors/common.h"
#include "pipeline/injectors/interpolation.h"

namespace lockstep {
namespace {

// Returns int64 [B, count]: 0, 1, ... plus each sample's offset along `dim`, uniform on ±`most`.
at::Tensor jittered_positions(const at::Tensor& x, int64_t dim, int64_t count, int64_t most,
                              Key key) {
  std::vector<int64_t> offsets;
  for (int64_t b = 0; b < x.size(0); ++b) {
    offsets.push_back(Random(key.fold(b).fold(dim)).integer(-most, most));
  }
  const at::Tensor first = on_device(offsets, x.device()).unsqueeze(1);
  return first + at::arange(count, first.options());
}

class MarginRemoval final : public UnaryInjector {
 public:
  void declare(Options& o) override {
    UnaryInjector::declare(o);
    o.add("margin", margin_, "The pixels to take off each side.").required().at_least(0);
    o.add("random_shift_max", shift_, "Moves each sample's window by up to this on each axis.")
        .at_least(0);
  }
  void validate() override {
    if (shift_ <= margin_) return;
    fail_option("random_shift_max", "must be at most margin ({}), but is {}", margin_, shift_);
  }

 private:
  at::Tensor apply(const at::Tensor& x, const Context& context) const override {
    if (x.dim() != 4 || margin_ >= (std::min(x.size(2), x.size(3)) + 1) / 2) {
      fail_shape(in_, x, fmt::format("[B, C, H, W], larger than two margins of {}", margin_));
    }
    at::Tensor y = x;
    for (const int64_t dim : {2, 3}) {
      const int64_t count = x.size(dim) - (2 * margin_);
      y = shift_ == 0
              ? y.narrow(dim, margin_, count)
              : gather_per_sample(y, dim,
                                  jittered_positions(x, dim, count, shift_, context.key) + margin_);
    }
    return y;
  }

  int64_t margin_ = 0;
  int64_t shift_ = 0;
};

class RandomShift final : public InOutInjector {
 public:
  void declare(Options& o) override {
    InOutInjector::declare(o);
    o.add("max_shift", most_, "The farthest move, either way, in each dimension after C.")
        .required()
        .at_least(0)
        .at_most(1e9);
    o.add("fill", fill_, "What moves in from outside.").one_of({"zero", "reflect", "wrap"});
  }

  // Each sample moves within its true size.
  void run(State& state, const Context& context) const override {
    const at::Tensor x = state.tensor(in_);
    if (x.dim() < 3 || x.numel() == 0) fail_shape(in_, x, "[B, C, ...], and not empty");
    const Padding padding = state.padding(in_);
    at::Tensor y = x;
    for (int64_t dim = 2; dim < x.dim(); ++dim) {
      const at::Tensor from = jittered_positions(x, dim, x.size(dim), most_, context.key);
      if (padding.lengths().contains(dim)) {
        const at::Tensor last = to_device_of((padding.lengths_along(x, dim) - 1).clamp_min(0), x);
        y = shifted(y, dim, from, last.unsqueeze(1), (2 * last).clamp_min(1).unsqueeze(1));
      } else {
        const int64_t last = x.size(dim) - 1;
        y = shifted(y, dim, from, last, std::max<int64_t>(2 * last, 1));
      }
    }
    state.set(out_, padding.fill(y), state.sample_rate(in_));
    if (!padding.empty()) state.set_padding(out_, padding);
  }

 private:
  // `last` is the last true position, and `period` that of a reflection: numbers, or [B, 1].
  template <class Size>
  at::Tensor shifted(const at::Tensor& x, int64_t dim, const at::Tensor& from, const Size& last,
                     const Size& period) const {
    if (fill_ == "wrap") return gather_per_sample(x, dim, from.remainder(last + 1));
    if (fill_ == "reflect")
      return gather_per_sample(x, dim, last - (from.remainder(period) - last).abs());
    at::Tensor inside;
    if constexpr (std::is_same_v<Size, int64_t>) {
      inside = from.clamp(0, last);
    } else {
      inside = at::minimum(from.clamp_min(0), last);
    }
    return gather_per_sample(x, dim, inside).masked_fill(along_dim(inside != from, x, dim), 0);
  }

  int64_t most_ = 0;
  std::string fill_ = "zero";
};

class RandomCrop final : public Injector {
 public:
  void declare(Options& o) override {
    o.add("in", in_,
          "Pictures [B, C, H, W], then any keys to cut alike, each a whole multiple of that size.")
        .required();
    o.add("out", out_, "A key for each of them.").required();
    o.add("dim_out", side_, "The side of the first result; the others keep their multiple.")
        .required()
        .at_least(1);
    o.add("dim_in", expected_side_, "If given, the first key's shorter side must be this.")
        .at_least(1);
    o.add("area", area_,
          "The range of the square's share of the picture, as [least, most]. By default its side "
          "is uniform from dim_out to the picture's shorter side.")
        .above(0)
        .at_most(1);
    o.add("mode", resize_.mode, "How the square is resized; bilinear and bicubic are antialiased.")
        .one_of({"nearest", "nearest-exact", "area", "bilinear", "bicubic"});
  }
  void validate() override {
    out_.require_one_for_each(in_);
    if (!area_.empty() && (area_.size() != 2 || area_[0] > area_[1])) {
      fail_option("area", "must be [least, most], but is [{}]", fmt::join(area_, ", "));
    }
    resize_.antialias = resize_.can_antialias();
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return in_; }
  std::vector<std::string> outputs() const override { return out_.names; }

  void run(State& state, const Context& context) const override {
    const at::Tensor first = state.tensor(in_.front());
    if (first.dim() != 4 || first.numel() == 0) fail_shape(in_.front(), first, "[B, C, H, W]");
    const int64_t shorter = std::min(first.size(2), first.size(3));
    if (expected_side_ && shorter != *expected_side_) {
      fail_shape(in_.front(), first,
                 fmt::format("dim_in ({}) on its shorter side", *expected_side_));
    }
    if (area_.empty() && shorter < side_) {
      fail_shape(in_.front(), first, fmt::format("at least dim_out ({}) high and wide", side_));
    }
    const Padding padding = state.padding(in_.front());
    std::vector<Square> squares;
    for (int64_t b = 0; b < first.size(0); ++b) {
      const at::Tensor own = padding.empty() ? first : padding.crop(first, b);
      squares.push_back(draw(context.key.fold(b), own.size(2), own.size(3)));
    }
    Values crops;
    for (const std::string& key : in_)
      crops.emplace_back(cut(key, state.tensor(key), first, squares));
    out_.assign(state, std::move(crops), "random_crop");
    if (padding.empty()) return;
    for (const std::string& key : out_.names) state.set_padding(key, {});
  }

 private:
  struct Square {
    int64_t side;
    int64_t top;
    int64_t left;
  };

  Square draw(Key key, int64_t height, int64_t width) const {
    Random random(key);
    const int64_t shorter = std::min(height, width);
    int64_t side = 0;
    if (area_.empty()) {
      side = random.integer(std::min(side_, shorter), shorter);
    } else {
      const double fraction = std::lerp(area_[0], area_[1], random.uniform());
      side = std::llround(std::sqrt(fraction * static_cast<double>(height * width)));
      side = std::clamp<int64_t>(side, 1, shorter);
    }
    return {side, random.integer(0, height - side), random.integer(0, width - side)};
  }

  at::Tensor cut(const std::string& key, const at::Tensor& x, const at::Tensor& first,
                 const std::vector<Square>& squares) const {
    const int64_t ratio = x.dim() == 4 ? x.size(2) / first.size(2) : 0;
    if (ratio == 0 || x.size(0) != first.size(0) || x.size(2) != ratio * first.size(2) ||
        x.size(3) != ratio * first.size(3)) {
      fail_shape(key, x,
                 fmt::format("a whole multiple of the size of '{}' {} (list the smallest first)",
                             in_.front(), format_shape(first.sizes())));
    }
    std::vector<at::Tensor> pictures = x.split(1);
    for (size_t b = 0; b < pictures.size(); ++b) {
      const auto [side, top, left] = squares[b];
      const at::Tensor square =
          pictures[b].narrow(2, top * ratio, side * ratio).narrow(3, left * ratio, side * ratio);
      pictures[b] = resize_(key, square, {side_ * ratio, side_ * ratio});
    }
    return at::cat(pictures);
  }

  std::vector<std::string> in_;
  OutputKeys out_;
  int64_t side_ = 1;
  std::optional<int64_t> expected_side_;
  std::vector<double> area_;
  Interpolation resize_{"bilinear"};
};

}  // namespace

void register_crop_injectors(Registry<Injector>& all) {
  all.add<MarginRemoval>("margin_removal", "Takes a margin off every side of a picture.");
  all.add<RandomShift>("random_shift", "Moves each sample by a random whole number of elements.");
  all.add<RandomCrop>("random_crop", "Cuts a random square from each picture, and resizes it.");
}

}  // namespace lockstep
