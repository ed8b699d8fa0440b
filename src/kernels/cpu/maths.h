#pragma once

// This is the kernels' element-wise arithmetic, for the CPU's vectors and a GPU's threads alike.

#ifdef __CUDACC__
#define LOCKSTEP_ANYWHERE __host__ __device__ __forceinline__
#else
#define LOCKSTEP_ANYWHERE [[gnu::always_inline]] inline
#endif

namespace lockstep::kernels {

/// `S` gives the type of an `Element`, a `Vector` of one or more of them, and `expm1`, which clamps
/// its argument to +-40.
template <class S>
struct Maths {
  using T = typename S::Element;
  using V = typename S::Vector;

  /// The two halves of WaveNet's gated activation, or their gradients.
  struct Gates {
    V filter;
    V gate;
  };
  LOCKSTEP_ANYWHERE static V sigmoid(V x) { return T(1) / (S::expm1(-x) + T(2)); }
  LOCKSTEP_ANYWHERE static Gates activate(Gates sums) {
    const V grown = S::expm1(T(2) * sums.filter);
    return {grown / (grown + T(2)), sigmoid(sums.gate)};
  }
  LOCKSTEP_ANYWHERE static V gated(Gates active) { return active.filter * active.gate; }
  LOCKSTEP_ANYWHERE static Gates gated_backward(Gates active, V given) {
    const V passed = given * active.gate;
    return {passed * (T(1) - active.filter * active.filter),
            passed * active.filter * (T(1) - active.gate)};
  }

  /// The gradient of a weight norm's direction. `radial` is dot(given, direction) / |direction|^2,
  /// and `factor` is gain / |direction|.
  LOCKSTEP_ANYWHERE static V direction_backward(V given, V direction, T radial, T factor) {
    return (given - radial * direction) * factor;
  }

  LOCKSTEP_ANYWHERE static V normalise(V x, T mean, T factor) { return (x - mean) * factor; }
  /// `mean` is the row's mean of `given`, and `radial` that of given * normal.
  LOCKSTEP_ANYWHERE static V normalise_backward(V given, V normal, T mean, T radial, T factor) {
    return (given - mean - normal * radial) * factor;
  }
  LOCKSTEP_ANYWHERE static V modulate(V normal, V shift, V scale) {
    return normal * (scale + T(1)) + shift;
  }
  LOCKSTEP_ANYWHERE static V modulate_backward(V given, V scale) { return given * (scale + T(1)); }
  LOCKSTEP_ANYWHERE static V add_gated(V input, V gate, V branch) { return gate * branch + input; }

  /// GELU in its tanh form is x times this: (1 + tanh(u)) / 2 is the sigmoid of 2u.
  LOCKSTEP_ANYWHERE static V gelu_share(V x) {
    return sigmoid(x * (x * x * T(kGeluCubic) + T(kGeluLinear)));
  }
  LOCKSTEP_ANYWHERE static V gelu_derivative(V x, V share) {
    return x * share * (T(1) - share) * (x * x * T(3 * kGeluCubic) + T(kGeluLinear)) + share;
  }

  /// `along` is the total of given * weight.
  LOCKSTEP_ANYWHERE static V softmax_backward(V given, V weight, V along, T scale) {
    return (given - along) * weight * scale;
  }

 private:
  static constexpr double kGeluLinear = 1.5957691216057308;  // 2 * sqrt(2 / pi)
  static constexpr double kGeluCubic = kGeluLinear * 0.044715;
};

}  // namespace lockstep::kernels
