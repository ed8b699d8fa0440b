#include "pipeline/losses/distributions.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <map>

#include "nn/sorting.h"

namespace lockstep {
namespace {

/// The mean square of each row. Autograd's own backward pass would make three more tensors.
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

/// [B]: over the sorted maps, the sum of the mean squared differences between each sample of `fake`
/// and the same sample of `real`, or that which `partners` names.
at::Tensor sample_distances(const Operand& fake, const Operand& real,
                            const at::Tensor& partners = {}) {
  fake.require_same_shapes(real);
  return fake.sum([&](size_t i) {
    const auto [ours, theirs] = sample_rows(fake[i], real[i]);
    return RowMeanSquares::apply(ours -
                                 (partners.defined() ? theirs.index_select(0, partners) : theirs));
  });
}

class DistributionLoss final : public Comparison {
 public:
  void declare(Options& options) override {
    Comparison::declare(options);
    judge_.declare(options,
                   "The network that turns `fake` and `real` into feature maps. Without it, the "
                   "two keys hold the maps.");
    options.add("sorted", sorted_,
                "Whether the maps come from `sort_channels`, and need no sorting.");
  }
  void validate() override {
    judge_.validate();
    if (sorted_ && judge_.network) {
      fail_option("sorted", "cannot be true of a network's maps; remove 'sorted' or 'network'");
    }
  }
  std::vector<NetworkCall> calls() const override { return judge_.calls(); }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return judge_.inputs({fake_, real_});
  }

  at::Tensor compute(const State& state, const Context& context) const override {
    const auto maps_of = [&](const std::string& key) {
      Operand maps = judge_(key, state.at(key), state, context);
      maps.require_dims(3, "[B, C, ...]");
      return sorted_ ? maps : sorted_channels(maps);
    };
    const Operand fake = maps_of(fake_);
    return sample_distances(fake, maps_of(real_)).mean();
  }

 private:
  Judge judge_;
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
    std::vector<std::string> keys = fake_;
    keys.insert(keys.end(), real_.begin(), real_.end());
    keys.push_back(negatives_);
    return keys;
  }

  at::Tensor compute(const State& state, const Context& /*context*/) const override {
    const at::Tensor& negatives = state.tensor(negatives_);
    std::map<std::string, Operand> sorted;  // A key that is named twice is sorted once.
    const auto maps_of = [&](const std::string& key) -> const Operand& {
      if (!sorted.contains(key)) sorted.emplace(key, sorted_channels({state, key}));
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
    return (at::stack(own).sum(0) / at::stack(other).sum(0)).sum();
  }

 private:
  std::vector<std::string> fake_;
  std::vector<std::string> real_;
  std::string negatives_;
};

}  // namespace

Operand sorted_channels(Operand maps) {
  maps.require_dims(3, "[B, C, ...]");
  for (at::Tensor& map : maps.tensors) map = sort_channels(map);
  return maps;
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
