// The symmetric contrastive loss of van den Oord et al. (2018) and CLIP (Radford et al., 2021).

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "pipeline/losses/operands.h"

namespace lockstep {
namespace {

// The mean of both directions' cross-entropies of the scores a bᵀ. Those are made a band of rows at
// a time, and again in the backward pass, so memory grows with the batch and not with its square.
struct PairedCrossEntropy : torch::autograd::Function<PairedCrossEntropy> {
  template <class Work>
  static void for_each_band(int64_t rows, const Work& work) {
    constexpr int64_t kScoresAtOnce = int64_t{1} << 22U;
    const int64_t band = std::max<int64_t>(kScoresAtOnce / rows, 64);
    for (int64_t top = 0; top < rows; top += band) work(top, std::min(band, rows - top));
  }

  // Returns the loss, and the number of rows whose best score is their partner's.
  static torch::autograd::variable_list forward(torch::autograd::AutogradContext* context,
                                                const at::Tensor& a, const at::Tensor& b) {
    const int64_t rows = a.size(0);
    const at::Tensor by_row = a.new_empty({rows});
    const at::Tensor paired = a.new_empty({rows});
    at::Tensor by_column = a.new_full({rows}, -INFINITY);
    const at::Tensor hits = a.new_zeros({});
    for_each_band(rows, [&](int64_t top, int64_t count) {
      const at::Tensor scores = a.narrow(0, top, count).mm(b.t());
      by_row.narrow(0, top, count).copy_(scores.logsumexp(1));
      paired.narrow(0, top, count).copy_(scores.diagonal(top));
      by_column = by_column.logaddexp(scores.logsumexp(0));
      hits.add_(scores.argmax(1).eq(at::arange(top, top + count, a.device())).sum());
    });
    context->save_for_backward({a, b, by_row, by_column});
    context->mark_non_differentiable({hits});
    return {((by_row - paired) + (by_column - paired)).mean() / 2, hits};
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& given) {
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const at::Tensor &a = saved[0], &b = saved[1], &by_row = saved[2], &by_column = saved[3];
    const at::Tensor to_a = at::empty_like(a);
    const at::Tensor to_b = at::zeros_like(b);
    for_each_band(a.size(0), [&](int64_t top, int64_t count) {
      const at::Tensor band = a.narrow(0, top, count);
      const at::Tensor scores = band.mm(b.t());
      const at::Tensor weights = (scores - by_row.narrow(0, top, count).unsqueeze(1)).exp_();
      weights.add_(scores.sub_(by_column).exp_()).diagonal(top).sub_(2);
      to_a.narrow(0, top, count).copy_(weights.mm(b));
      to_b.addmm_(weights.t(), band);
    });
    const at::Tensor factor = given[0] / (2 * a.size(0));
    return {to_a.mul_(factor), to_b.mul_(factor)};
  }
};

class InfoNceLoss final : public Loss {
 public:
  void declare(Options& options) override {
    options.add("a", a_, "The key of one side's embeddings: [B, D].").required();
    options.add("b", b_, "The key of their partners: [B, D].").required();
    options.add("temperature", temperature_, "Divides the cosine similarities.").above(0);
    options.add("log_scale", log_scale_,
                "The key of a learned scalar, such as CLIP's `logit_scale`. Its exponential "
                "multiplies the similarities, in place of `temperature`.");
    options
        .add("accuracy", accuracy_,
             "The name of the logged share of `a` whose nearest in `b` is its partner.")
        .on_resume(OnResume::kFree);
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return log_scale_ ? std::vector{a_, b_, *log_scale_} : std::vector{a_, b_};
  }
  bool spans_batch() const override { return true; }

  Terms compute(const State& state, const Context& context) const override {
    const at::Tensor a = unit_rows(state, a_);
    const at::Tensor b = unit_rows(state, b_);
    if (a.sizes() != b.sizes()) {
      fail_input("'{}' is {} and '{}' is {}, but each row needs a partner of its size", a_,
                 format_shape(a.sizes()), b_, format_shape(b.sizes()));
    }
    const auto found = PairedCrossEntropy::apply(scaled(a, state), b);
    const Count count = Count::of(a.size(0));
    context.report(accuracy_, {count.divide(found[1]), count});
    return {{found[0], count}};
  }

 private:
  static at::Tensor unit_rows(const State& state, const std::string& key) {
    const Operand operand(state, key);
    if (operand.tensors.size() != 1 || operand[0].dim() != 2)
      fail_input("'{}' must be embeddings [B, D], but is {}", key, state.at(key).describe());
    return operand[0] / at::linalg_vector_norm(operand[0], 2, 1, true).clamp_min(1e-12);
  }

  at::Tensor scaled(const at::Tensor& x, const State& state) const {
    if (!log_scale_) return x / temperature_;
    const at::Tensor& scale = state.tensor(*log_scale_);
    if (scale.dim() != 0)
      fail_input("'{}' must have no dimensions, but is {}", *log_scale_, Value(scale).describe());
    return x * scale.exp();
  }

  std::string a_;
  std::string b_;
  double temperature_ = 0.1;
  std::optional<std::string> log_scale_;
  std::string accuracy_ = "accuracy";
};

}  // namespace

void add_info_nce_loss(Registry<Loss>& all) {
  all.add<InfoNceLoss>("info_nce",
                       "The symmetric cross-entropy of cosine similarities, in which each row's "
                       "negatives are all other rows of the batch.");
}

}  // namespace lockstep
