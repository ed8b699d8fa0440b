// Losses on the state's own tensors.

#include <ATen/ATen.h>

#include <cmath>

#include "pipeline/losses/operands.h"

namespace lockstep {
namespace {

class DirectLoss final : public Loss {
 public:
  void declare(Options& options) override {
    options.add("key", key_, "The key whose mean is the loss.").required();
    options.add("count", count_,
                "The key that says how many terms `key` is the mean of: one number, or one for "
                "each sample. By default a scalar is a mean over the samples.");
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return count_ ? std::vector{key_, *count_} : std::vector{key_};
  }

  std::vector<std::string> counted_inputs(int64_t /*step*/) const override {
    return {count_.value_or(key_)};
  }
  std::vector<Count> counts(const State& state, const Context& context) const override {
    return count_ ? std::vector{stated_count(state)} : Loss::counts(state, context);
  }

  Terms compute(const State& state, const Context& context) const override {
    const Value& value = state.at(key_);
    const auto as_tensor = [&] {
      return at::full({}, value.number(), at::device(context.device).dtype(at::kFloat));
    };
    if (count_) {
      const Operand means(fmt::format("'{}'", key_), value.is_number() ? as_tensor() : value);
      const Count count = stated_count(state);
      return {{means.sum([&](size_t i) { return pooled(means[i], count, state); }), count}};
    }
    if (value.is_number()) return {{as_tensor(), Count::of(context.samples)}};
    const Operand values = Operand::padded(state, key_);
    return values.terms([&](size_t i) -> Term {
      if (values[i].dim() > 0 && values[i].numel() > 1) return values.padding(i).mean(values[i]);
      return {values[i].mean(), Count::of(context.samples)};
    });
  }

 private:
  Count stated_count(const State& state) const {
    const Value& value = state.at(*count_);
    Count count = value.is_number() ? Count{value.number()}
                                    : Count::sum_of(state.tensor_preferring_host(*count_));
    if (count.known < 0 || !std::isfinite(count.known))
      fail_input("the count '{}' must be 0 or more, but is {}", *count_, count.known);
    return count;
  }

  // A mean of no terms is 0/0, and is left out.
  at::Tensor pooled(const at::Tensor& means, const Count& count, const State& state) const {
    if (!count.on_device.defined() && count.known == 0) return at::zeros({}, means.options());
    if (means.numel() == 1) {
      const at::Tensor mean = means.reshape({});
      return count.on_device.defined() ? mean.masked_fill(count.on_device == 0, 0) : mean;
    }
    const Value& each = state.at(*count_);
    if (!each.is_tensor() || each.tensor().sizes() != means.sizes()) {
      fail_input(
          "with a 'count', '{}' must be one mean or have a count for each element, but it is {} "
          "and '{}' is {}",
          key_, Value(means).describe(), *count_, each.describe());
    }
    const at::Tensor weights = each.tensor().detach().to(means.scalar_type());
    return count.divide((means.masked_fill(weights == 0, 0) * weights).sum());
  }

  std::string key_;
  std::optional<std::string> count_;
};

class PixelLoss final : public Comparison {
 public:
  void declare(Options& options) override {
    Comparison::declare(options);
    criterion_.declare(options);
  }

  Terms compute(const State& state, const Context& /*context*/) const override {
    const auto [fake, real] = operands(state);
    return fake.terms([&](size_t i) { return criterion_(fake[i] - real[i], real.padding(i)); });
  }

 private:
  Criterion criterion_;
};

class PsnrMeasure final : public Comparison {
 public:
  void declare(Options& options) override {
    Comparison::declare(options);
    options.add("low", low_, "The value of black; `fake` is clamped to it.");
    options.add("high", high_, "The value of white; `fake` is clamped to it.");
  }
  void validate() override {
    if (high_ <= low_) fail_option("high", "must be above 'low' ({}), but is {}", low_, high_);
  }

  Terms compute(const State& state, const Context& /*context*/) const override {
    constexpr double kLeastError = 1e-10;  // 100 dB, so that one flat picture leaves a mean finite.
    const auto [fake, real] = operands(state);
    fake.require_dims(2, "[B, ...]");
    return fake.terms([&](size_t i) -> Term {
      const Padding padding = real.padding(i);
      const at::Tensor error = padding.fill(fake[i].clamp(low_, high_) - real[i]) / (high_ - low_);
      return {-10 * padding.sample_means(error.square()).clamp_min(kLeastError).log10().mean(),
              real.samples(i)};
    });
  }

 private:
  double low_ = 0;
  double high_ = 1;
};

class TotalVariationLoss final : public Loss {
 public:
  void declare(Options& options) override {
    options.add("key", key_, "The pictures or signals to keep smooth: [B, C, ...].").required();
    criterion_.declare(options);
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return {key_}; }

  Terms compute(const State& state, const Context& /*context*/) const override {
    const Operand values = Operand::padded(state, key_);
    values.require_dims(3, "[B, C, ...]");
    Terms terms;
    for (size_t i = 0; i < values.tensors.size(); ++i) {
      for (int64_t dim = 2; dim < values[i].dim(); ++dim)
        terms.push_back(along(values[i], values.padding(i), dim));
    }
    return terms;
  }

 private:
  Term along(const at::Tensor& x, Padding padding, int64_t dim) const {
    if (x.size(dim) == 1) return {at::zeros({}, x.options())};
    if (padding.lengths().contains(dim))
      padding.set(dim, padding.lengths_along(x, dim) - 1, x.size(dim) - 1);
    return criterion_(x.diff(1, dim), padding);
  }

  std::string key_;
  Criterion criterion_;
};

}  // namespace

void add_basic_losses(Registry<Loss>& all) {
  all.add<DirectLoss>("direct", "The mean of a key, such as a loss that a network computed.");
  all.add<PixelLoss>("pixel", "The mean penalty on the difference of two tensors of one shape.");
  all.add<PsnrMeasure>("psnr",
                       "The mean peak signal-to-noise ratio of the samples, in decibels. Higher is "
                       "better: log it with `weight = 0`.");
  all.add<TotalVariationLoss>("total_variation",
                              "The mean penalty on neighbours' differences, summed over the axes.");
}

}  // namespace lockstep
