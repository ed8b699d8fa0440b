#include "kernels/three_taps.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/sum.h>

#include <algorithm>
#include <array>

#include "core/tensor/parallel.h"
#include "kernels/kernel_choice.h"

namespace lockstep {
namespace {

// F(4, 3) makes a group of four outputs from six inputs. It takes both the inputs and the weights
// to six planes, multiplies plane by plane, and takes the six products back to four outputs.
constexpr int kGroupSize = 4;
constexpr int kPlanes = 6;
constexpr int64_t kGroupsAtOnce = 252;  // So that the planes stay in the cache.
// The polynomials are evaluated here and at infinity, which rounds less than at 0, +-1 and +-2.
constexpr std::array<double, kPlanes - 1> kPoints = {0, 0.625, -0.625, 1.5, -1.5};

/// The coefficients, from the constant up, of the product of (x - p) over the points but one.
constexpr std::array<double, kPlanes> vanishing_polynomial(int except) {
  std::array<double, kPlanes> terms = {1};
  for (int point = 0; point < kPlanes - 1; ++point) {
    if (point == except) continue;
    for (int i = kPlanes - 1; i >= 0; --i) {
      terms[i] = (i > 0 ? terms[i - 1] : 0) - kPoints[point] * terms[i];
    }
  }
  return terms;
}

/// Evaluates a polynomial of `size` coefficients at every point.
constexpr kernels::Mixing evaluation(int size) {
  kernels::Mixing mixing{kPlanes, size};
  for (int point = 0; point < kPlanes - 1; ++point) {
    double power = 1;
    for (int i = 0; i < size; ++i, power *= kPoints[point]) mixing.factors[point][i] = power;
  }
  mixing.factors[kPlanes - 1][size - 1] = 1;
  return mixing;
}

constexpr kernels::Mixing input_to_planes() {
  kernels::Mixing mixing{kPlanes, kPlanes};
  for (int plane = 0; plane < kPlanes; ++plane) {
    std::ranges::copy(vanishing_polynomial(plane), mixing.factors[plane]);
  }
  return mixing;
}

/// The input's gradient is a convolution too, with the taps `reversed`.
constexpr kernels::Mixing weight_to_planes(bool reversed) {
  kernels::Mixing mixing = evaluation(3);
  for (int plane = 0; plane < kPlanes; ++plane) {
    double* taps = mixing.factors[plane];
    if (reversed) std::swap(taps[0], taps[2]);
    for (int other = 0; other < kPlanes - 1 && plane < kPlanes - 1; ++other) {
      if (other == plane) continue;
      for (int tap = 0; tap < 3; ++tap) taps[tap] /= kPoints[plane] - kPoints[other];
    }
  }
  return mixing;
}

constexpr kernels::Mixing transposed(const kernels::Mixing& mixing) {
  kernels::Mixing result{mixing.inputs, mixing.outputs};
  for (int i = 0; i < mixing.outputs; ++i) {
    for (int j = 0; j < mixing.inputs; ++j) result.factors[j][i] = mixing.factors[i][j];
  }
  return result;
}

constexpr kernels::Mixing kInputToPlanes = input_to_planes();
constexpr kernels::Mixing kOutputToPlanes = evaluation(kGroupSize);
constexpr kernels::Mixing kPlanesToOutput = transposed(kOutputToPlanes);

/// Holds six matrices, each with one row for each group.
class Planes {
 public:
  Planes(int64_t groups, int64_t columns, const at::TensorOptions& options)
      : groups_(groups), memory_(at::empty({kPlanes * groups, columns}, options)) {}

  at::Tensor operator[](int64_t plane) const { return memory_.narrow(0, plane * groups_, groups_); }

  void fill(const kernels::Mixing& mixing, const kernels::Groups& from) const {
    mix(mixing, from, slots(), {});
  }
  void empty_into(const kernels::Mixing& mixing, const kernels::Groups& to,
                  const kernels::Epilogue& epilogue = {}) const {
    mix(mixing, slots(), to, epilogue);
  }

 private:
  kernels::Groups slots() const {
    return {as_matrix(memory_), kPlanes * groups_, kPlanes, groups_};
  }
  void mix(const kernels::Mixing& mixing, const kernels::Groups& from, const kernels::Groups& to,
           const kernels::Epilogue& epilogue) const {
    TORCH_CHECK(from.matrix.columns == to.matrix.columns, "a convolution expected ",
                to.matrix.columns, " channels, but got ", from.matrix.columns);
    parallel_ranges(groups_, 8, [&](int64_t begin, int64_t end) {
      cpu_kernels(memory_).mix(mixing, from, to, epilogue, begin, end);
    });
  }

  int64_t groups_;
  at::Tensor memory_;
};

/// Views a weight as one group for each output, whose slots are its taps.
kernels::Groups tap_groups(const at::Tensor& weight) {
  return {as_matrix(weight.view({3 * weight.size(0), -1})), 3, 3};
}

int64_t count_groups(const ThreeTaps& layer, int64_t rows) {
  const kernels::Groups groups{{}, layer.length, kGroupSize, layer.dilation};
  return rows / layer.length * groups.per_sequence();
}

/// Computes the convolution of `input`, or if `backward` its transpose.
///
/// Going backward, `input` is the output's gradient. Its planes also give the weight's gradient,
/// with those of `original`, the forward pass's input: so no group overlaps another's results.
void winograd(const ThreeTaps& layer, bool backward, const at::Tensor& output,
              const at::Tensor& input, const ProductEpilogue& epilogue,
              const at::Tensor& original = {}, const at::Tensor& to_weight = {}) {
  const at::TensorOptions options = layer.weight.options();
  const int64_t rows = output.size(0);
  const auto time_groups = [&](const at::Tensor& matrix, int64_t origin, int64_t first) {
    TORCH_CHECK(
        matrix.size(0) == rows && rows % layer.length == 0 && matrix.dtype() == options.dtype(),
        "a convolution of ", rows, " rows got ", matrix.toString(), " ", matrix.sizes());
    return kernels::Groups{as_matrix(matrix), layer.length, kGroupSize,
                           layer.dilation,    origin,       first};
  };
  const Planes weights(layer.weight.size(0), layer.weight.size(1) / 3, options);
  weights.fill(weight_to_planes(backward), tap_groups(layer.weight));
  std::vector<PackedWeights> packed;
  for (int plane = 0; plane < kPlanes; ++plane) {
    packed.emplace_back(std::vector{backward ? weights[plane] : weights[plane].t()});
  }
  const Planes& to_weights = weights;  // Packing has freed their memory for reuse.

  const int64_t groups = count_groups(layer, rows);
  for (int64_t first = 0; first < groups; first += kGroupsAtOnce) {
    const int64_t count = std::min(kGroupsAtOnce, groups - first);
    const Planes inputs(count, input.size(1), options);
    const Planes outputs(count, output.size(1), options);
    inputs.fill(kInputToPlanes, time_groups(input, -1, first));
    if (to_weight.defined()) outputs.fill(kOutputToPlanes, time_groups(original, 0, first));
    for (int plane = 0; plane < kPlanes; ++plane) {
      if (to_weight.defined()) {
        weight_gradients(to_weights[plane], {}, inputs[plane], {{outputs[plane]}}, count,
                         first > 0);
      }
      packed[plane].multiply(outputs[plane], {{inputs[plane]}}, count);
    }
    outputs.empty_into(kPlanesToOutput, time_groups(output, 0, first), epilogue.for_kernel(output));
  }
  if (to_weight.defined()) {
    TORCH_CHECK(to_weight.sizes() == layer.weight.sizes() && to_weight.dtype() == options.dtype(),
                "a weight's gradient must have its shape and type");
    to_weights.empty_into(transposed(weight_to_planes(true)), tap_groups(to_weight));
  }
  if (epilogue.then) parallel_ranges(rows, kGroupsAtOnce, epilogue.then);
}

}  // namespace

bool ThreeTaps::uses_winograd(int64_t rows) const {
  // Otherwise the transforms cost more than they save, or the groups are mostly padding.
  return std::min(weight.size(0), weight.size(1) / 3) >= 96 && rows >= 400 &&
         count_groups(*this, rows) * kPlanes <= 2 * rows;
}

void ThreeTaps::forward(const at::Tensor& output, const at::Tensor& input,
                        std::vector<ProductTerm> more, const ProductEpilogue& epilogue) const {
  const int64_t inputs = weight.size(1) / 3;
  if (!uses_winograd(input.size(0))) {
    for (int64_t tap = 0; tap < 3; ++tap) {
      more.push_back({{input, (tap - 1) * dilation}, weight.narrow(1, tap * inputs, inputs).t()});
    }
    sum_products(output, more, length, epilogue);
  } else if (more.empty()) {
    winograd(*this, /*backward=*/false, output, input, epilogue);
  } else {
    winograd(*this, /*backward=*/false, output, input, {.addend = epilogue.addend});
    ProductEpilogue rest = epilogue;
    rest.addend = output;
    sum_products(output, more, length, rest);
  }
}

void ThreeTaps::backward(const at::Tensor& gradient, const at::Tensor& input,
                         const Gradients& results, const ProductEpilogue& epilogue) const {
  if (uses_winograd(input.size(0))) {
    if (results.bias.defined()) results.bias.copy_(at::sum(gradient, 0));
    winograd(*this, /*backward=*/true, results.input, gradient, epilogue, input, results.weight);
    return;
  }
  const int64_t inputs = weight.size(1) / 3;
  std::vector<Shifted> taps;
  std::vector<ProductTerm> terms;
  for (int64_t tap = 0; tap < 3; ++tap) {
    taps.push_back({input, (tap - 1) * dilation});
    terms.push_back({{gradient, (1 - tap) * dilation}, weight.narrow(1, tap * inputs, inputs)});
  }
  if (results.weight.defined()) {
    weight_gradients(results.weight, results.bias, gradient, taps, length);
  }
  sum_products(results.input, terms, length, epilogue);
}

}  // namespace lockstep
