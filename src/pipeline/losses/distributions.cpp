#include "pipeline/losses/distributions.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <map>

#include "kernels/sorting.h"

namespace lockstep {
namespace {

/// Computes each row's mean square. Autograd's own backward pass would make three more tensors.
struct RowMeanSquares : torch::autograd::Function<RowMeanSquares> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& rows) {
    context->save_for_backward({rows});
    return rows.square().mean(1);
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const at::Tensor rows = context->get_saved_variables()[0];
    return {rows * (gradients[0] * 2 / rows.size(1)).unsqueeze(1)};
  }
};

/// Returns [B]: the mean squared difference, summed over the maps, between each sample of `fake`
/// and the same sample of `real`, or the one that `negatives` names.
at::Tensor sample_distances(const Operand& fake, const Operand& real,
                            const at::Tensor& negatives = {}) {
  fake.require_same_shapes(real);
  return fake.sum([&](size_t i) {
    if (const Padding padding = real.padding(i); !padding.empty())
      return padding.sample_means(padding.fill(fake[i] - real[i]).square());
    const auto [ours, theirs] = sample_rows(fake[i], real[i]);
    return RowMeanSquares::apply(
        ours - (negatives.defined() ? theirs.index_select(0, negatives) : theirs));
  });
}

Operand sorted_channels(Operand maps) {
  maps.require_dims(3, "[B, C, ...]");
  for (size_t i = 0; i < maps.tensors.size(); ++i)
    maps.tensors[i] = sort_true_channels(maps[i], maps.padding(i));
  return maps;
}

class DistributionLoss final : public FeatureComparison {
 public:
  void declare(Options& options) override {
    FeatureComparison::declare(options);
    options.add("sorted", sorted_,
                "Whether the maps come from `sort_channels`, and need no sorting.");
  }
  void validate() override {
    FeatureComparison::validate();
    if (sorted_ && network_.name) {
      fail_option("sorted", "cannot be true of a network's maps; remove 'sorted' or 'network'");
    }
  }

  Terms compute(const State& state, const Context& context) const override {
    const auto maps_of = [&](const std::string& key) {
      Operand maps = network_(key, state.at(key), state, context);
      maps.require_dims(3, "[B, C, ...]");
      return sorted_ ? maps : sorted_channels(maps);
    };
    const Operand fake = maps_of(fake_);
    const Operand real = maps_of(real_);
    fake.require_same_shapes(real);
    for (size_t i = 0; i < real.tensors.size(); ++i) {
      if (fake.padding(i).equals(real.padding(i))) continue;
      fail_input(
          "{} and {} are compared value by value, but their samples differ in size before they are "
          "padded; give the data a `crop` that every item fills",
          fake.name, real.name);
    }
    return {{sample_distances(fake, real).mean(), real.samples()}};
  }

 private:
  bool sorted_ = false;
};

/// AesFA's aesthetic feature contrastive loss (Kwon and others, 2024).
class ContrastLoss final : public Loss {
 public:
  void declare(Options& options) override {
    options.add("fake", fake_, "Keys that hold feature maps of what a network made.").required();
    options.add("real", real_, "For each of those, the key of the maps that it should resemble.")
        .required();
    options.add("negatives", negatives_, "The key that `nearest_other` wrote.").required();
  }
  void validate() override {
    if (fake_.empty()) fail_option("fake", "must name at least one key, but is empty");
    if (fake_.size() != real_.size()) {
      fail_option("real", "must name a key for each of the {} in 'fake', but names {}",
                  fake_.size(), real_.size());
    }
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return concat_keys(concat_keys(fake_, real_), {negatives_});
  }

  Terms compute(const State& state, const Context& context) const override {
    const at::Tensor& negatives = state.tensor(negatives_);
    std::map<std::string, Operand> sorted;  // A key that is named twice is sorted once.
    const auto maps_of = [&](const std::string& key) -> const Operand& {
      if (!sorted.contains(key)) sorted.emplace(key, sorted_channels(Operand::padded(state, key)));
      require_one_size(sorted.at(key));
      for (const at::Tensor& map : sorted.at(key).tensors) {
        if (negatives.scalar_type() != at::kLong || !negatives.sizes().equals({map.size(0)})) {
          fail_input("'{}' must be int64 [{}], an index for each sample of '{}', but is {}",
                     negatives_, map.size(0), key, Value(negatives).describe());
        }
      }
      return sorted.at(key);
    };
    std::vector<at::Tensor> own;
    std::vector<at::Tensor> other;
    for (size_t i = 0; i < fake_.size(); ++i) {
      own.push_back(sample_distances(maps_of(fake_[i]), maps_of(real_[i])));
      other.push_back(sample_distances(maps_of(fake_[i]), maps_of(real_[i]), negatives));
    }
    // The paper sums over the samples, so a short micro-batch is scaled up to a full one.
    const double scale = std::max(
        static_cast<double>(context.full_samples) / static_cast<double>(context.samples), 1.0);
    return {{(at::stack(own).sum(0) / at::stack(other).sum(0)).sum(), Count::of(negatives.size(0)),
             scale}};
  }

 private:
  std::vector<std::string> fake_;
  std::vector<std::string> real_;
  std::string negatives_;
};

}  // namespace

at::Tensor sort_true_channels(const at::Tensor& maps, const Padding& padding) {
  if (padding.empty()) return sort_channels(maps);
  std::vector<at::Tensor> samples;
  for (int64_t b = 0; b < maps.size(0); ++b) {
    const at::Tensor own = padding.crop(maps, b).contiguous();
    std::vector<int64_t> margins;
    for (int64_t dim = maps.dim() - 1; dim > 0; --dim)
      margins.insert(margins.end(), {0, maps.size(dim) - own.size(dim)});
    samples.push_back(at::constant_pad_nd(own.numel() > 0 ? sort_channels(own) : own, margins));
  }
  return at::cat(samples);
}

void require_one_size(const Operand& maps) {
  if (!maps.is_padded()) return;
  fail_input(
      "the samples of {} are compared with each other, but differ in size before they are padded; "
      "give the data a `crop` that every item fills",
      maps.name);
}

std::pair<at::Tensor, at::Tensor> sample_rows(const at::Tensor& a, const at::Tensor& b) {
  if (a.stride(1) != 1) return {a.flatten(1), b.flatten(1)};
  return {a.movedim(1, -1).flatten(1), b.movedim(1, -1).flatten(1)};
}

void add_distribution_losses(Registry<Loss>& all) {
  all.add<DistributionLoss>(
      "distribution",
      "The mean squared difference between feature maps whose channels are each sorted, summed "
      "over the maps: a style loss. Both sides get gradients.");
  all.add<ContrastLoss>(
      "contrast",
      "Each sample's `distribution` distance from its own `real`, divided by that from its "
      "negative's, and summed over the micro-batch. Both sides get gradients.");
}

}  // namespace lockstep
