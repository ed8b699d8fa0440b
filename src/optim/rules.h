#pragma once

// The arithmetic of each optimiser, for one element. It is written once, for T = float or double in
// the CPU's kernels and for T = at::Tensor on other devices. A rule is made from `RuleSettings`, or
// from `DeviceSettings`, which has a tensor for each number; its constants are worked out in
// float64.
//
// Note [hypergradients]. A hypergradient needs the derivative of the last update by each
// hyperparameter, with all earlier state held constant (Chandra et al., 2022). `derivatives` gives
// those from the state that the update left, so no graph is kept. Where the state alone is not
// enough, the update leaves one more value in `extra`.

#include <array>
#include <cmath>
#include <cstdint>
#include <type_traits>

namespace lockstep {

enum class Rule : uint8_t { kSgd, kAdam, kRmsProp, kAdaGrad };

/// The hyperparameters that can be learned, as indices of `Derivatives`.
enum Hyper : uint8_t { kRate, kFirstDecay, kSecondDecay, kEpsilon, kHyperCount };
template <class T>
using Derivatives = std::array<T, kHyperCount>;

/// All that one update of one tensor depends on.
struct RuleSettings {
  Rule rule = Rule::kSgd;
  /// The rate; the momentum or beta1; beta2 or RMSProp's alpha; epsilon.
  std::array<double, kHyperCount> hyper = {};
  double gradient_scale = 1;  ///< The factor from gradient clipping.
  double l2 = 0;              ///< This times the weight is added to the gradient.
  double decay = 0;           ///< Decoupled: the weight shrinks by this times the rate.
  double dampening = 0;
  bool nesterov = false;
  double count = 1;  ///< The number of this tensor's updates, this one included.

  /// A value as the rule's arithmetic takes it.
  static double constant(double value) { return value; }
};

template <class T>
struct RuleState {
  T weight;
  T first;   ///< The momentum, or the gradient's mean.
  T second;  ///< The gradient's mean square, or its sum of squares.
  T extra;
};

namespace rules {

using std::pow;
using std::sqrt;

/// Returns `top / bottom`, or 0 where `bottom` is 0, such as a mean square that has underflowed.
template <class Top, class T>
T over_nonzero(const Top& top, const T& bottom) {
  if constexpr (std::is_floating_point_v<T>) {
    return bottom != 0 ? top / bottom : T{0};
  } else {
    return (top / bottom).where(bottom != 0, 0);
  }
}

/// Returns 0 where `value` is 0, and 1 elsewhere.
template <class T>
T indicator(const T& value) {
  return over_nonzero(value, value);
}

template <class T>
struct Constants {
  explicit Constants(const auto& s)
      : rate(s.constant(s.hyper[kRate])),
        first(s.constant(s.hyper[kFirstDecay])),
        second(s.constant(s.hyper[kSecondDecay])),
        rest_first(s.constant(1 - s.hyper[kFirstDecay])),
        rest_second(s.constant(1 - s.hyper[kSecondDecay])),
        eps(s.constant(s.hyper[kEpsilon])),
        scale(s.constant(s.gradient_scale)),
        l2(s.constant(s.l2)),
        over_first(s.constant(over_nonzero(1, s.hyper[kFirstDecay]))),
        over_second(s.constant(over_nonzero(1, s.hyper[kSecondDecay]))) {}

  T gradient_of(const RuleState<T>& state, const T& raw) const {
    return (raw * scale) + (state.weight * l2);
  }

  T rate, first, second, rest_first, rest_second, eps, scale, l2, over_first, over_second;
};

/// `extra` is the momentum before the update.
template <class T>
struct Sgd : Constants<T> {
  explicit Sgd(const auto& s)
      : Constants<T>(s),
        fresh(s.constant(1 - (s.dampening * indicator(s.count - 1)))),
        ahead(s.constant(s.nesterov ? 1 : 0)) {}

  void update(RuleState<T>& x, const T& raw) const {
    x.extra = x.first;
    x.first = (x.extra * this->first) + (this->gradient_of(x, raw) * fresh);
    x.weight = x.weight - (direction(x) * this->rate);
  }
  Derivatives<T> derivatives(const RuleState<T>& x) const {
    const T by_momentum = (x.extra * (1 - ahead)) + ((x.first + (x.extra * this->first)) * ahead);
    return {-direction(x), by_momentum * -this->rate, x.first * 0, x.first * 0};
  }
  // Nesterov's direction is the gradient plus momentum times the new buffer.
  T direction(const RuleState<T>& x) const {
    return x.first + ((x.first - x.extra) * (ahead * this->first));
  }

  T fresh, ahead;
};

/// `extra` is the gradient.
template <class T>
struct Adam : Constants<T> {
  explicit Adam(const auto& s)
      : Constants<T>(s),
        unbias_first(s.constant(1 / (1 - pow(s.hyper[kFirstDecay], s.count)))),
        unbias_second(s.constant(1 / (1 - pow(s.hyper[kSecondDecay], s.count)))),
        drift_first(s.constant(s.count * pow(s.hyper[kFirstDecay], s.count - 1))),
        drift_second(s.constant(s.count * pow(s.hyper[kSecondDecay], s.count - 1))),
        shrink(s.constant(1 - (s.hyper[kRate] * s.decay))),
        decay_of_shrunk(s.constant(over_nonzero(s.decay, 1 - (s.hyper[kRate] * s.decay)))) {}

  void update(RuleState<T>& x, const T& raw) const {
    x.extra = this->gradient_of(x, raw);
    x.first = (x.first * this->first) + (x.extra * this->rest_first);
    x.second = (x.second * this->second) + (x.extra * x.extra * this->rest_second);
    x.weight = (x.weight * shrink) - (x.first * (this->rate * unbias_first) /
                                      (sqrt(x.second * unbias_second) + this->eps));
  }
  Derivatives<T> derivatives(const RuleState<T>& x) const {
    const T mean = x.first * unbias_first;
    const T square = x.second * unbias_second;
    const T root = sqrt(square);
    const T inverse = 1 / (root + this->eps);
    const T direction = mean * inverse;
    const T by_root = direction * inverse * this->rate;
    const T mean_by_first =
        (((x.first - x.extra) * this->over_first) + (mean * drift_first)) * unbias_first;
    const T square_by_second =
        (((x.second - (x.extra * x.extra)) * this->over_second) + (square * drift_second)) *
        unbias_second;
    return {-direction - ((x.weight + (direction * this->rate)) * decay_of_shrunk),
            mean_by_first * inverse * -this->rate,
            by_root * over_nonzero(square_by_second, root * 2), by_root};
  }

  T unbias_first, unbias_second, drift_first, drift_second, shrink, decay_of_shrunk;
};

/// AdaGrad is RMSProp with nothing forgotten and no momentum. `extra` is the gradient.
template <class T>
struct RmsProp : Constants<T> {
  explicit RmsProp(const auto& s)
      : Constants<T>(s),
        keep(s.rule == Rule::kAdaGrad ? T(s.constant(1)) : this->second),
        take(s.rule == Rule::kAdaGrad ? T(s.constant(1)) : this->rest_second),
        has_momentum(s.constant(indicator(s.hyper[kFirstDecay]))) {}

  void update(RuleState<T>& x, const T& raw) const {
    x.extra = this->gradient_of(x, raw);
    x.second = (x.second * keep) + (x.extra * x.extra * take);
    x.first = (x.first * this->first) + (x.extra / (sqrt(x.second) + this->eps));
    x.weight = x.weight - (x.first * this->rate);
  }
  Derivatives<T> derivatives(const RuleState<T>& x) const {
    const T root = sqrt(x.second);
    const T inverse = 1 / (root + this->eps);
    const T scaled = x.extra * inverse;
    const T by_root = scaled * inverse * this->rate;
    const T square_by_second = (x.second - (x.extra * x.extra)) * this->over_second;
    return {-((x.first - scaled) * has_momentum) - scaled,
            (x.first - scaled) * (this->over_first * -this->rate),
            by_root * over_nonzero(square_by_second, root * 2), by_root};
  }

  T keep, take, has_momentum;
};

/// Calls `use` with the rule that `settings` name.
template <class T, class Use>
[[gnu::always_inline]] inline auto with_rule(const auto& settings, const Use& use) {
  if (settings.rule == Rule::kSgd) return use(Sgd<T>(settings));
  if (settings.rule == Rule::kAdam) return use(Adam<T>(settings));
  return use(RmsProp<T>(settings));
}

}  // namespace rules
}  // namespace lockstep
