// Injectors that rename, reshape, split and join.

#include <ATen/ATen.h>

#include <algorithm>

#include "pipeline/injectors/common.h"

namespace lockstep {
namespace {

class DirectInjector final : public InOutInjector {
 public:
  void declare(Options& o) override {
    declare_keys(o, "The key to read, which may hold any value.");
  }
  void run(State& state, const Context& /*context*/) const override { state.alias(out_, in_); }
};

class PadInjector final : public UnaryInjector {
 public:
  void declare(Options& o) override {
    UnaryInjector::declare(o);
    o.add("multiple", multiple_, "What the length must divide by.").required().at_least(1);
  }

  void run(State& state, const Context& context) const override {
    const at::Tensor x = state.tensor(in_);
    Padding padding = state.padding(in_);
    UnaryInjector::run(state, context);
    if (x.dim() < 2) return;
    const int64_t last = x.dim() - 1;
    padding.set(last, padding.lengths_along(x, last), state.tensor(out_).size(last));
    if (!padding.empty()) state.set_padding(out_, std::move(padding));
  }

 private:
  at::Tensor apply(const at::Tensor& x, const Context& /*context*/) const override {
    const int64_t over = x.size(checked_dim(in_, x, -1)) % multiple_;
    return over == 0 ? x : at::constant_pad_nd(x, {0, multiple_ - over});
  }

  int64_t multiple_ = 1;
};

class SqueezeInjector final : public UnaryInjector {
 public:
  void declare(Options& o) override {
    UnaryInjector::declare(o);
    o.add("dim", dim_, "The dimension to drop.").required();
  }

 private:
  at::Tensor apply(const at::Tensor& x, const Context& /*context*/) const override {
    if (x.size(checked_dim(in_, x, dim_)) != 1) {
      fail_shape(in_, x, fmt::format("of size 1 in dimension {}", dim_));
    }
    return x.squeeze(dim_);
  }

  int64_t dim_ = 0;
};

class BatchRotate final : public UnaryInjector {
 public:
  void run(State& state, const Context& context) const override {
    const Padding before = state.padding(in_);
    UnaryInjector::run(state, context);
    Padding rotated;
    for (const auto& [dim, lengths] : before.lengths())
      rotated.set(dim, lengths.roll(1, 0), state.tensor(out_).size(dim));
    if (!before.empty()) state.set_padding(out_, std::move(rotated));
  }

 private:
  at::Tensor apply(const at::Tensor& x, const Context& /*context*/) const override {
    if (x.size(checked_dim(in_, x, 0)) < 2) {
      fail_input(
          "'{}' is {}, and a lone sample would be paired with itself; every micro-batch needs at "
          "least 2 samples (see run.micro_batch)",
          in_, Value(x).describe());
    }
    return x.roll(1, 0);
  }
};

class Concatenate final : public Injector {
 public:
  void declare(Options& o) override {
    o.add("in", in_, "Two or more keys, in order.").required();
    o.add("out", out_, "The key to write.").required();
    o.add("dim", dim_, "The dimension to join along.").required();
  }
  void validate() override {
    if (in_.size() < 2) fail_option("in", "must list two or more keys, but has {}", in_.size());
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return in_; }
  std::vector<std::string> outputs() const override { return {out_}; }
  void run(State& state, const Context& /*context*/) const override {
    const State before = state;
    const at::Tensor joined = at::cat(matching_tensors(state, in_, dim_), dim_);
    state.set(out_, joined, common_sample_rate(state, in_));
    if (!before.has_padding()) return;
    const int64_t dim = checked_dim(out_, joined, dim_);
    state.defer_paddings(out_, [this, before, joined, dim] {
      return Paddings{dim == 0 ? stacked_padding(before, joined)
                               : merged_padding(before, joined, dim)};
    });
  }

 private:
  Padding stacked_padding(const State& before, const at::Tensor& joined) const {
    Padding padding;
    for (int64_t dim = 1; dim < joined.dim(); ++dim) {
      std::vector<at::Tensor> lengths;
      for (const std::string& key : in_)
        lengths.push_back(before.padding(key).lengths_along(before.tensor(key), dim).cpu());
      padding.set(dim, at::cat(lengths), joined.size(dim));
    }
    return padding;
  }

  // An element counts as padding if it is padding in any of the joined tensors.
  Padding merged_padding(const State& before, const at::Tensor& joined, int64_t along) const {
    Padding padding;
    for (size_t i = 0; i < in_.size(); ++i) {
      const Padding part = before.padding(in_[i]);
      for (const auto& [dim, lengths] : part.lengths()) {
        if (dim == along && i + 1 < in_.size()) {
          fail_input(
              "'{}' holds the padding of '{}' in its middle; join that key last, or give the data "
              "a `crop` that every item fills",
              out_, in_[i]);
        }
        const int64_t start = joined.size(dim) - before.tensor(in_[i]).size(dim);
        padding.set(dim, at::minimum(padding.lengths_along(joined, dim), lengths.cpu() + start),
                    joined.size(dim));
      }
    }
    return padding;
  }

  std::vector<std::string> in_;
  std::string out_;
  int64_t dim_ = 0;
};

class IndicesExtractor final : public Injector {
 public:
  void declare(Options& o) override {
    o.add("in", in_, "The key to read.").required();
    o.add("out", out_, "A key for each slice.").required();
    o.add("dim", dim_, "The dimension to take apart.");
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return {in_}; }
  std::vector<std::string> outputs() const override { return out_.names; }
  void run(State& state, const Context& /*context*/) const override {
    const at::Tensor& x = state.tensor(in_);
    const int64_t dim = checked_dim(in_, x, dim_);
    const auto rate = dim + 1 < x.dim() ? state.sample_rate(in_) : std::nullopt;
    const std::vector<at::Tensor> slices = x.unbind(dim);
    if (slices.size() != out_.names.size()) {
      fail_shape(in_, x,
                 fmt::format("of size {} in dimension {}, a slice for each key of 'out'",
                             out_.names.size(), dim_));
    }
    for (size_t i = 0; i < slices.size(); ++i) state.set(out_.names[i], slices[i], rate);
  }

 private:
  std::string in_;
  OutputKeys out_;
  int64_t dim_ = 1;
};

class DecomposeDimension final : public InOutInjector {
 public:
  void declare(Options& o) override {
    declare_keys(o, "The key to read.", "Row k·B + b gets slice k of sample b.");
    o.add("dim", dim_, "The dimension to merge into the batch.").required();
    o.add("cutoff_dim", rows_,
          "Keeps only this many rows, or all if -1. Only then are OUT_reverse_shape and "
          "OUT_reverse_permute written, for recompose_dimension.")
        .at_least(-1);
  }
  void validate() override {
    if (dim_ == 0) fail_option("dim", "must not be 0, which is the batch itself");
    if (rows_ == 0) fail_option("cutoff_dim", "must be -1 or a number of rows, but is 0");
  }
  std::vector<std::string> outputs() const override {
    if (rows_ > 0) return {out_};
    return {out_, out_ + "_reverse_shape", out_ + "_reverse_permute"};
  }

  void run(State& state, const Context& /*context*/) const override {
    const int64_t dim = checked_dim(in_, state.tensor(in_), dim_);
    if (dim == 0) fail_input("dimension {} of '{}' is the batch itself; name another", dim_, in_);
    const at::Tensor moved = state.tensor(in_).movedim(dim, 0);
    const auto rate = dim + 1 < moved.dim() ? state.sample_rate(in_) : std::nullopt;
    const Padding before = state.padding(in_);
    const at::Tensor rows =
        rows_ > 0 ? moved.flatten(0, 1).slice(0, 0, rows_) : moved.flatten(0, 1);
    state.set(out_, rows, rate);
    if (!before.empty()) state.set_padding(out_, padding_of_rows(before, dim, moved, rows));
    if (rows_ > 0) return;
    Values permutation;
    for (int64_t d = 1; d < moved.dim(); ++d) permutation.emplace_back(d);
    permutation.insert(permutation.begin() + dim, Value(int64_t{0}));
    state.set(out_ + "_reverse_shape", Values(moved.sizes().begin(), moved.sizes().end()));
    state.set(out_ + "_reverse_permute", std::move(permutation));
  }

 private:
  static Padding padding_of_rows(const Padding& before, int64_t merged, const at::Tensor& moved,
                                 const at::Tensor& rows) {
    Padding padding;
    const auto set = [&](int64_t dim, const at::Tensor& lengths) {
      padding.set(dim, lengths.flatten().slice(0, 0, rows.size(0)), rows.size(dim));
    };
    for (const auto& [dim, lengths] : before.lengths()) {
      if (dim != merged) set(dim < merged ? dim : dim - 1, lengths.repeat({moved.size(0)}));
    }
    // A slice that lies in the padding becomes a row of no length.
    if (before.lengths().contains(merged) && rows.dim() > 1) {
      const at::Tensor& lengths = before.lengths().at(merged);
      const at::Tensor is_true =
          at::arange(moved.size(0), lengths.options()).unsqueeze(1).lt(lengths).flatten();
      const int64_t last = rows.dim() - 1;
      set(last, to_device_of(padding.lengths_along(rows, last), is_true) *
                    is_true.slice(0, 0, rows.size(0)));
    }
    return padding;
  }

  int64_t dim_ = 1;
  int64_t rows_ = -1;
};

class RecomposeDimension final : public InOutInjector {
 public:
  void declare(Options& o) override {
    declare_keys(o, "The decomposed rows, whose other sizes may have changed.");
    o.add("reverse_shape", shape_, "The OUT_reverse_shape of decompose_dimension.").required();
    o.add("reverse_permute", order_, "Its OUT_reverse_permute.").required();
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return {in_, shape_, order_}; }

  void run(State& state, const Context& /*context*/) const override {
    const std::vector<int64_t> shape = integers(state, shape_);
    const std::vector<int64_t> order = integers(state, order_);
    const int64_t dim = std::ranges::find(order, 0) - order.begin();
    if (dim == std::ssize(order)) {
      fail_input("'{}' must be a permutation, but is {}", order_, format_shape(order));
    }
    const at::Tensor x = state.tensor(in_);
    if (x.dim() < std::max<int64_t>(dim, 1) || x.size(0) != shape[0] * shape[1]) {
      fail_shape(in_, x,
                 fmt::format("{} x {} rows, of at least {} dimensions", shape[0], shape[1], dim));
    }
    const State before = state;
    const at::Tensor y = x.unflatten(0, {shape[0], shape[1]}).movedim(0, dim).contiguous();
    state.set(out_, y, state.sample_rate(in_));
    if (!before.has_padding(in_)) return;
    state.defer_paddings(out_, [this, before, y, dim] {
      return Paddings{padding_of_samples(before.padding(in_), dim, y)};
    });
  }

 private:
  static Padding padding_of_samples(const Padding& of_rows, int64_t merged, const at::Tensor& y) {
    Padding padding;
    at::Tensor is_true;
    for (const auto& [dim, lengths] : of_rows.lengths()) {
      const at::Tensor by_slice = lengths.cpu().view({y.size(merged), y.size(0)});
      const int64_t moved = dim < merged ? dim : dim + 1;
      padding.set(moved, by_slice.amax(0), y.size(moved));
      is_true = is_true.defined() ? is_true.logical_and(by_slice > 0) : by_slice > 0;
    }
    if (is_true.defined()) padding.set(merged, is_true.sum(0), y.size(merged));
    return padding;
  }

  static std::vector<int64_t> integers(const State& state, const std::string& key) {
    const Value& value = state.at(key);
    if (!value.is_list() || value.list().size() < 2 ||
        !std::ranges::all_of(value.list(), &Value::is_integer)) {
      fail_input("'{}' must come from decompose_dimension, but is {}", key, value.describe());
    }
    std::vector<int64_t> numbers;
    for (const Value& item : value.list()) numbers.push_back(item.integer());
    return numbers;
  }

  std::string shape_;
  std::string order_;
};

}  // namespace

void register_shape_injectors(Registry<Injector>& all) {
  all.add<DirectInjector>("direct", "Gives a value a second name.");
  all.add<PadInjector>("pad", "Appends zeros to the last dimension, up to a multiple.");
  all.add<SqueezeInjector>("squeeze", "Drops a dimension of size 1.");
  all.add<BatchRotate>("batch_rotate", "Gives each sample the one before it in its micro-batch.");
  all.add<Concatenate>("concatenate", "Joins tensors along a dimension.");
  all.add<IndicesExtractor>("indices_extractor", "Gives each slice of a dimension its own key.");
  all.add<DecomposeDimension>("decompose_dimension", "Merges a dimension into the batch.");
  all.add<RecomposeDimension>("recompose_dimension", "Undoes decompose_dimension.");
}

}  // namespace lockstep
