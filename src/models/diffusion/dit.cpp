#include "models/diffusion/dit.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include <cmath>
#include <map>

#include "core/tensor/full_precision.h"
#include "kernels/transformer_operators.h"
#include "models/diffusion/transformer_block.h"
#include "nn/recompute.h"

namespace lockstep {
namespace {

using diffusion::Affine;
using diffusion::TransformerBlock;

constexpr int64_t kTimeFeatures = 256;
constexpr double kEmbeddingDeviation = 0.02;

/// Glorot and Bengio's (2010) starting values, taking `shape` as [out, the rest].
Affine xavier_affine(const Scope& scope, at::IntArrayRef shape) {
  const auto fans = static_cast<double>(shape[0] + c10::multiply_integers(shape.slice(1)));
  return {scope.uniform("weight", shape, std::sqrt(6 / fans)),
          scope.constant("bias", {shape[0]}, 0)};
}

Affine normal_affine(const Scope& scope, at::IntArrayRef shape) {
  return {scope.normal("weight", shape, kEmbeddingDeviation),
          scope.constant("bias", {shape[0]}, 0)};
}

Affine zero_affine(const Scope& scope, at::IntArrayRef shape) {
  return {scope.constant("weight", shape, 0), scope.constant("bias", {shape[0]}, 0)};
}

/// 10000^(-i / count) for i below `count`, in float64.
at::Tensor falling_frequencies(int64_t count) {
  return at::pow(10000.0, at::arange(count, at::kDouble) / -count);
}

/// [1, rows * columns, width]: the sines and cosines of a token's column, then those of its row.
at::Tensor position_table(int64_t rows, int64_t columns, int64_t width) {
  const at::Tensor frequencies = falling_frequencies(width / 4);
  const at::Tensor across = at::arange(columns, at::kDouble).repeat({rows}).outer(frequencies);
  const at::Tensor down =
      at::arange(rows, at::kDouble).repeat_interleave(columns).outer(frequencies);
  return at::cat({across.sin(), across.cos(), down.sin(), down.cos()}, 1).unsqueeze(0);
}

class DitNetwork final : public NativeNetwork, public Segmented {
 public:
  DitNetwork(const Dit& options, const Init& init)
      : NativeNetwork(init),
        options_(options),
        shape_{options.channels, options.input_size.front(), options.input_size.back()},
        rows_(shape_[1] / options.patch),
        columns_(shape_[2] / options.patch),
        frequencies_(falling_frequencies(kTimeFeatures / 2).to(init.options)) {
    const Scope model = Scope(*this) / "model";
    const int64_t width = options.width.value();
    const int64_t patch = options.patch;
    patches_ = xavier_affine(model / "x_embedder.proj", {width, options.channels, patch, patch});
    positions_ = model.buffer("pos_embed", position_table(rows_, columns_, width));
    time_in_ = normal_affine(model / "t_embedder.mlp.0", {width, kTimeFeatures});
    time_out_ = normal_affine(model / "t_embedder.mlp.2", {width, width});
    if (options.classes > 0) {
      const int64_t entries = options.classes + (knows_no_class() ? 1 : 0);
      classes_ =
          model.normal("y_embedder.embedding_table.weight", {entries, width}, kEmbeddingDeviation);
    }
    for (int64_t i = 0; i < options.depth.value(); ++i) add_block(model / "blocks" / i, width);
    pixels_ = zero_affine(model / "final_layer.linear", {patch * patch * options.channels, width});
    last_modulation_ = zero_affine(model / "final_layer.adaLN_modulation.1", {2 * width, width});
    levels_ = options.preconditioning.kind == "iddpm" ? Scope(*this).buffer("u", iddpm_levels())
                                                      : at::empty({0}, init.options);
  }

  std::vector<std::string> methods() const override {
    return {"forward", "raw", "sample_shape", "noise_levels"};
  }
  std::vector<std::string> argument_names(const std::string& method) const override {
    if (method == "forward") return {"x", "sigma", "labels"};
    if (method == "raw") return {"x", "c_noise", "labels"};
    return {};
  }

  Values call(const std::string& method, const Values& arguments) override {
    if (method == "sample_shape") return {shape_.begin(), shape_.end()};
    if (method == "noise_levels") return {levels_};
    const char* level_name = method == "raw" ? "c_noise" : "sigma";
    if (arguments.size() < 2 || arguments.size() > 3) {
      fail_input("dit takes x, {} and optionally labels, but got {}", level_name,
                 Value(arguments).describe());
    }
    const at::Tensor x = checked_samples(arguments[0]);
    const at::Tensor level = checked_levels(arguments[1], level_name, x);
    const at::Tensor labels = class_rows(arguments.size() > 2 ? arguments[2] : Value(), x);
    if (method == "raw") return {transform(x, level, labels)};
    const auto network = [&](const at::Tensor& scaled, const at::Tensor& time) {
      return transform(scaled, time, labels);
    };
    return {options_.preconditioning.denoise(network, x, level, levels_)};
  }

 private:
  bool knows_no_class() const { return options_.label_dropout > 0; }

  void add_block(const Scope& scope, int64_t width) {
    const auto hidden = static_cast<int64_t>(static_cast<double>(width) * options_.mlp_ratio);
    blocks_.push_back({.layers = {zero_affine(scope / "adaLN_modulation.1", {6 * width, width}),
                                  xavier_affine(scope / "attn.qkv", {3 * width, width}),
                                  xavier_affine(scope / "attn.proj", {width, width}),
                                  xavier_affine(scope / "mlp.fc1", {hidden, width}),
                                  xavier_affine(scope / "mlp.fc2", {width, hidden})},
                       .heads = options_.heads.value()});
  }

  at::Tensor checked_samples(const Value& value) const {
    const at::Tensor& x = value.tensor();
    if (x.dim() != 4 || x.sizes().slice(1) != shape_ || x.size(0) == 0 || !x.is_floating_point()) {
      fail_input(
          "this denoiser is made for samples of shape {} (its 'channels' and 'input_size'), but "
          "got a batch of {}; give the data or the canvas that shape, or use another denoiser",
          format_shape(shape_), value.describe());
    }
    return x.to(positions_.scalar_type());
  }

  static at::Tensor checked_levels(const Value& value, const char* name, const at::Tensor& x) {
    if (value.is_number()) return at::full({x.size(0)}, value.number(), x.options());
    const at::Tensor& levels = value.tensor();
    if (levels.numel() != 1 && levels.numel() != x.size(0)) {
      fail_input("{} must hold one value, or one for each of the {} samples, but is {}", name,
                 x.size(0), value.describe());
    }
    return levels.to(x.scalar_type()).flatten().expand({x.size(0)});
  }

  /// Each sample's row of the table of classes; undefined if there is no such table.
  at::Tensor class_rows(const Value& value, const at::Tensor& x) const {
    const int64_t classes = options_.classes;
    if (classes == 0) {
      if (value.is_none()) return {};
      fail_input("this denoiser has no classes, but got labels; set its 'classes', or pass none");
    }
    if (value.is_none() && !knows_no_class()) {
      fail_input(
          "this denoiser knows only labelled samples, but got no labels; pass some (guidance "
          "needs a denoiser that was trained with 'label_dropout' above 0)");
    }
    if (value.is_none()) return at::full({x.size(0)}, classes, x.options().dtype(at::kLong));
    const at::Tensor& labels = value.tensor();
    if (labels.scalar_type() != at::kLong || labels.dim() != 1 || labels.size(0) != x.size(0)) {
      fail_input("labels must be int64 [{}], but are {}", x.size(0), value.describe());
    }
    if (labels.is_cpu()) {  // Reading them would stall a GPU, whose look-up checks them too.
      const int64_t least = knows_no_class() ? -1 : 0;
      const at::Tensor wrong = labels.masked_select(labels.lt(least) | labels.ge(classes));
      if (wrong.numel() > 0) {
        fail_input("this denoiser's 'classes' allow labels {} to {}, but it got {}", least,
                   classes - 1, wrong[0].item<int64_t>());
      }
    }
    at::Tensor dropped = labels.eq(-1);
    if (training() && knows_no_class()) {
      dropped |= at::rand(labels.sizes(), x.options()).lt(options_.label_dropout);
    }
    return labels.masked_fill(dropped, classes);
  }

  at::Tensor transform(const at::Tensor& x, const at::Tensor& time,
                       const at::Tensor& labels) const {
    const at::Tensor angles = time.unsqueeze(1) * frequencies_;
    at::Tensor embedding = time_out_(at::silu(time_in_(at::cat({angles.cos(), angles.sin()}, 1))));
    if (labels.defined()) embedding = embedding + at::embedding(classes_, labels);
    const at::Tensor condition = at::silu(embedding);

    // A convolution whose stride is its size is a product with the patches.
    const int64_t patch = options_.patch;
    const at::Tensor patches = x.reshape({-1, shape_[0], rows_, patch, columns_, patch})
                                   .permute({0, 2, 4, 1, 3, 5})
                                   .reshape({x.size(0), rows_ * columns_, -1});
    at::Tensor tokens = at::linear(patches, patches_.weight.flatten(1), patches_.bias) + positions_;
    for (const TransformerBlock& block : blocks_) {
      const auto run = [&block](const Values& given) -> Values {
        return {block(given[0].tensor(), given[1].tensor())};
      };
      tokens = segment(run, {tokens, condition})[0].tensor();
    }

    const auto parts = last_modulation_(condition).chunk(2, 1);
    const FullPrecision full_precision;  // The preconditioning magnifies this layer's errors.
    return pixels_(modulated_norm(tokens, parts[0], parts[1]))
        .view({-1, rows_, columns_, patch, patch, shape_[0]})
        .permute({0, 5, 1, 3, 2, 4})
        .reshape(x.sizes());
  }

  Dit options_;
  std::vector<int64_t> shape_;
  int64_t rows_;
  int64_t columns_;
  at::Tensor frequencies_;
  Affine patches_;
  at::Tensor positions_;
  Affine time_in_;
  Affine time_out_;
  at::Tensor classes_;
  std::vector<TransformerBlock> blocks_;
  Affine pixels_;
  Affine last_modulation_;
  at::Tensor levels_;
};

}  // namespace

void Dit::declare(Options& o) {
  o.add("input_size", input_size, "A sample's side, or its height and width.")
      .at_least(1)
      .at_most(16384);
  o.add("channels", channels, "A sample's channels.").at_least(1).at_most(4096);
  o.add("patch", patch, "The side of the square that becomes one token.").at_least(1);
  o.add("size", size, "The published size that `width`, `depth` and `heads` default to.")
      .one_of({"S", "B", "L", "XL"});
  o.add("width", width, "A token's features: 384, 768, 1024 or 1152 by `size`.")
      .at_least(4)
      .at_most(16384);
  o.add("depth", depth, "Blocks: 12, 12, 24 or 28 by `size`.").at_least(1).at_most(1024);
  o.add("heads", heads, "Attention heads: 6, 12, 16 or 16 by `size`.").at_least(1);
  o.add("mlp_ratio", mlp_ratio, "An MLP's hidden features, as a multiple of `width`.")
      .at_least(0.25)
      .at_most(64);
  o.add("classes", classes, "How many class labels there are; 0 for none.")
      .at_least(0)
      .at_most(10'000'000);
  o.add("label_dropout", label_dropout,
        "The share of training samples that lose their label, which guidance needs.")
      .at_least(0)
      .at_most(1);
  o.add("preconditioning", preconditioning.kind,
        "How the transformer's input and output are scaled; iddpm goes with the vp loss.")
      .one_of(Preconditioning::kinds());
  o.add("sigma_data", preconditioning.sigma_data, "For edm: the deviation of the clean data.")
      .above(0);
}

void Dit::validate() {
  struct Size {
    int64_t width;
    int64_t depth;
    int64_t heads;
  };
  static const std::map<std::string, Size> sizes = {
      {"S", {384, 12, 6}}, {"B", {768, 12, 12}}, {"L", {1024, 24, 16}}, {"XL", {1152, 28, 16}}};
  const Size& named = sizes.at(size);
  width = width.value_or(named.width);
  depth = depth.value_or(named.depth);
  heads = heads.value_or(named.heads);
  if (*width % 4 != 0) {
    fail_option("width", "must be a multiple of 4 for the position table, but is {}", *width);
  }
  if (*width % *heads != 0) {
    fail_option("heads", "must divide 'width' ({}), but is {}", *width, *heads);
  }
  if (input_size.empty() || input_size.size() > 2) {
    fail_option("input_size", "must be one or two numbers, but has {}", input_size.size());
  }
  for (const int64_t side : input_size) {
    if (side % patch == 0) continue;
    fail_option("patch",
                "must divide 'input_size' ({}), but is {}; choose a divisor, or crop or pad the "
                "samples to a multiple of it",
                side, patch);
  }
}

std::unique_ptr<Network> Dit::build(const Init& init) const {
  return std::make_unique<DitNetwork>(*this, init);
}

void add_dit(Registry<Architecture>& all) {
  all.add<Dit>("dit",
               "A diffusion transformer that denoises: `forward(x, sigma, labels)`. Its method "
               "`raw(x, c_noise, labels)` leaves out the preconditioning.");
}

}  // namespace lockstep
