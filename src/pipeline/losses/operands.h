#pragma once

// Base classes and helpers with which losses get their tensors and compare them.

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "pipeline/loss.h"

namespace lockstep {

/// The tensors of one key or one network call, through lists and dicts: one or more, none empty,
/// and each float32 or float64, since a mean in half precision loses most of its terms.
struct Operand {
  /// `name` is how messages call it, such as "'image'". Throws `InputError` if it has no tensor.
  Operand(std::string name, const Value& value);
  Operand(const State& state, const std::string& key);
  /// Reads a key together with its padding, which may cost a run of the network that made it.
  static Operand padded(const State& state, const std::string& key);

  /// These checks throw `InputError`. `layout` spells the shape out, as in "[B, C, ...]".
  void require_dims(int64_t least, std::string_view layout) const;
  void require_same_count(const Operand& other) const;
  void require_same_shapes(const Operand& other) const;

  /// Sums `term(i)` over the indices of the tensors.
  template <class Make>
  at::Tensor sum(const Make& term) const {
    at::Tensor total = term(size_t{0});
    for (size_t i = 1; i < tensors.size(); ++i) total = total.add(term(i));
    return total;
  }
  /// Lists `term(i)` for the index of each tensor.
  template <class Make>
  Terms terms(const Make& term) const {
    Terms all;
    for (size_t i = 0; i < tensors.size(); ++i) all.push_back(term(i));
    return all;
  }
  const at::Tensor& operator[](size_t index) const { return tensors[index]; }
  Padding padding(size_t index) const { return paddings.empty() ? Padding() : paddings[index]; }
  bool is_padded() const;
  /// Returns the count of a term that is a mean over the samples.
  Count samples(size_t index = 0) const { return Count::of(tensors[index].size(0)); }

  std::string name;
  std::vector<at::Tensor> tensors;
  Paddings paddings;
};

/// The options `criterion` and `charbonnier_epsilon`: how differences become one number.
struct Criterion {
  std::string name = "l1";
  double epsilon = 1e-3;

  void declare(Options& options);
  /// Returns the mean penalty over the true elements.
  Term operator()(const at::Tensor& difference, const Padding& padding) const;
};

/// The network, such as a discriminator or a feature extractor, that a loss may apply to its keys.
struct LossNetwork {
  std::optional<std::string> name;
  std::string method = "forward";
  std::vector<std::string> conditions;
  std::vector<int64_t> results;

  /// Returns the option `network`, which `doc` describes.
  Option& declare(Options& options, std::string doc);
  void validate() const;

  std::vector<NetworkCall> calls() const;
  /// Returns `keys`, followed by the keys that the network is conditioned on.
  std::vector<std::string> inputs(const std::vector<std::string>& keys) const {
    return concat_keys(keys, conditions);
  }

  /// Returns the network's chosen results for `input`, or `input` itself if there is no network.
  /// `input` has the shapes and the padding of `key`. The network sees zeros in that padding.
  Operand operator()(const std::string& key, const Value& input, const State& state,
                     const Context& context) const;
  /// Applies the network to a key of the state without recording an autograd graph.
  Operand constant(const std::string& key, const State& state, const Context& context) const;
};

/// A loss that compares the keys `fake` and `real`. It ignores the padding of `real`.
class Comparison : public Loss {
 public:
  std::vector<std::string> inputs(int64_t /*step*/) const override { return {fake_, real_}; }
  void declare(Options& options) override;

  /// `real` stands in for `fake`, so that counting needs no run of the network that makes it.
  std::vector<std::string> counted_inputs(int64_t step) const override;
  std::vector<Count> counts(const State& state, const Context& context) const override;

 protected:
  /// Returns `fake`, and `real` with its padding. Throws `InputError` if their shapes differ.
  std::pair<Operand, Operand> operands(const State& state) const;

  std::string fake_;
  std::string real_;
};

/// A loss that compares the feature maps of `fake` and `real`, which a network may compute.
class FeatureComparison : public Comparison {
 public:
  void declare(Options& options) override;
  void validate() override { network_.validate(); }
  std::vector<NetworkCall> calls() const override { return network_.calls(); }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return network_.inputs({fake_, real_});
  }

 protected:
  LossNetwork network_;
};

}  // namespace lockstep
