// Injectors for style transfer.

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <limits>
#include <numeric>

#include "core/tensor/full_precision.h"
#include "core/tensor/map_tensors.h"
#include "pipeline/injectors/common.h"
#include "pipeline/losses/distributions.h"
#include "signal/constant_tensor.h"

namespace lockstep {
namespace {

/// Returns the size of the first dimension, on which all of a key's tensors must agree.
int64_t batch_size_of(const State& state, const std::string& key) {
  const std::vector<at::Tensor> tensors = state.at(key).tensors();
  const auto fits = [&](const at::Tensor& x) {
    return x.dim() > 0 && x.size(0) == tensors[0].size(0);
  };
  if (tensors.empty() || !std::ranges::all_of(tensors, fits)) {
    fail_input("'{}' must hold tensors with one number of samples, but is {}", key,
               state.at(key).describe());
  }
  return tensors[0].size(0);
}

class ListItem final : public InOutInjector {
 public:
  void declare(Options& o) override {
    declare_keys(o, "The key of a list, such as a network's feature maps.");
    o.add("index", index_, "Which item, counted from 0; a lone value is item 0.")
        .required()
        .at_least(0);
  }

  void run(State& state, const Context& /*context*/) const override {
    const Value& value = state.at(in_);
    const Values items = value.items();
    if (index_ >= std::ssize(items)) {
      fail_input("'index' counts from 0 and is {}, but '{}' is {}", index_, in_, value.describe());
    }
    state.set(out_, items[index_]);
  }

 private:
  int64_t index_ = 0;
};

class SortChannels final : public InOutInjector {
 public:
  void declare(Options& o) override {
    declare_keys(o, "Feature maps [B, C, ...], or a list of them.",
                 "Gets them in the same shapes.");
  }

  void run(State& state, const Context& /*context*/) const override {
    const Paddings paddings = state.paddings(in_);
    size_t next = 0;
    state.set(out_, map_value(state.at(in_), [&](const at::Tensor& maps) {
                if (maps.dim() < 3 || maps.numel() == 0) fail_shape(in_, maps, "[B, C, ...]");
                return sort_true_channels(at_least_float32(maps),
                                          paddings.empty() ? Padding() : paddings[next++]);
              }));
    if (!paddings.empty()) state.defer_paddings(out_, [paddings] { return Paddings(paddings); });
  }
};

/// Computes the mean squared difference between each row of `a` and each of `b`, by products.
at::Tensor all_row_distances(const at::Tensor& a, const at::Tensor& b) {
  // The rows are cut into pieces, since a product of very long rows is slow and loses digits.
  const int64_t piece = std::gcd(a.size(1), int64_t{1024});
  const auto pieces = [&](const at::Tensor& rows) { return rows.unflatten(1, {-1, piece}); };
  const auto squares = [&](const at::Tensor& rows) {
    return at::linalg_vector_norm(pieces(rows), 2, 2).square().sum(1);
  };
  const at::Tensor products = pieces(a).transpose(0, 1).bmm(pieces(b).permute({1, 2, 0})).sum(0);
  return (squares(a).unsqueeze(1) + squares(b) - 2 * products) / a.size(1);
}

class NearestOther final : public Injector {
 public:
  void declare(Options& o) override {
    o.add("fake", fake_, "Feature maps [B, C, ...], or a list of them.").required();
    o.add("real", real_, "Maps of the same shapes, among whose samples it chooses.").required();
    o.add("out", out_, "Gets int64 [B]: the choices, the lowest index where several tie.")
        .required();
    o.add("distances", distances_, "If given, gets [B, B]: from each `fake` to each `real`.");
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return {fake_, real_}; }
  std::vector<std::string> outputs() const override {
    if (!distances_) return {out_};
    return {out_, *distances_};
  }

  void run(State& state, const Context& context) const override {
    const at::NoGradGuard no_grad;
    const FullPrecision no_autocast;
    const Operand fake(state, fake_);
    const Operand real = Operand::padded(state, real_);
    require_one_size(real);
    fake.require_dims(2, "[B, C, ...]");
    fake.require_same_shapes(real);
    // The last micro-batch of a validation may hold one sample, which then chooses itself.
    if (batch_size_of(state, fake_) == 1 && context.training) {
      fail_input(
          "chooses each sample's negative among the others of its micro-batch, but that holds only "
          "1; set run.micro_batch to 2 or more");
    }
    const at::Tensor distances = fake.sum([&](size_t i) {
      const auto [ours, theirs] = sample_rows(fake[i], real[i]);
      return all_row_distances(ours, theirs);
    });
    const double never = std::numeric_limits<double>::infinity();
    state.set(out_, distances.clone().fill_diagonal_(never).argmin(1));
    if (distances_) state.set(*distances_, distances);
  }

 private:
  std::string fake_;
  std::string real_;
  std::string out_;
  std::optional<std::string> distances_;
};

class EveryPair final : public Injector {
 public:
  void declare(Options& o) override {
    o.add("in", in_, "Two keys, of M and N samples; each holds a tensor or a list.").required();
    o.add("out", out_, "Two keys, of M·N samples; the second changes fastest.").required();
  }
  void validate() override {
    if (in_.size() != 2) fail_option("in", "must name two keys, but names {}", in_.size());
    if (out_.names.size() != 2) {
      fail_option("out", "must name two keys, but names {}", out_.names.size());
    }
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return in_; }
  std::vector<std::string> outputs() const override { return out_.names; }

  void run(State& state, const Context& /*context*/) const override {
    const std::vector counts = {batch_size_of(state, in_[0]), batch_size_of(state, in_[1])};
    Values results;
    for (const int side : {0, 1}) {
      results.push_back(map_value(state.at(in_[side]), [&](const at::Tensor& x) {
        return at::stack(std::vector(counts[1 - side], x), 1 - side).flatten(0, 1);
      }));
    }
    out_.assign(state, std::move(results), "every_pair");
  }

 private:
  std::vector<std::string> in_;
  OutputKeys out_;
};

class PairTable final : public InOutInjector {
 public:
  void declare(Options& o) override {
    o.add("in", in_, "Pictures [M·N, C, H, W], in the order of `every_pair`.").required();
    o.add("rows", rows_, "The M pictures that head the rows.").required();
    o.add("columns", columns_, "The N pictures that head the columns.").required();
    o.add("out", out_, "Gets one picture, [1, C, (M+1)·H, (N+1)·W].").required();
  }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return {in_, rows_, columns_};
  }

  void run(State& state, const Context& /*context*/) const override {
    const at::Tensor cells = at_least_float32(state.tensor(in_));
    if (cells.dim() != 4) fail_shape(in_, cells, "[M·N, C, H, W]");
    const at::Tensor rows = headings(state, rows_, cells);
    const at::Tensor columns = headings(state, columns_, cells);
    if (cells.size(0) != rows.size(0) * columns.size(0)) {
      fail_shape(in_, cells, fmt::format("{} by {} pictures", rows.size(0), columns.size(0)));
    }
    const at::Tensor top = at::cat({at::zeros_like(rows.narrow(0, 0, 1)), columns}).unsqueeze(0);
    const at::Tensor body = at::cat({rows.unsqueeze(1), cells.unflatten(0, {rows.size(0), -1})}, 1);
    const at::Tensor table = at::cat({top, body}).permute({2, 0, 3, 1, 4});
    state.set(out_, table.flatten(3, 4).flatten(1, 2).unsqueeze(0));
  }

 private:
  static at::Tensor headings(const State& state, const std::string& key, const at::Tensor& cells) {
    const at::Tensor x = state.tensor(key).to(cells.dtype());
    if (x.dim() != 4 || x.size(1) != cells.size(1) || x.numel() == 0) {
      fail_shape(key, x, fmt::format("pictures [B, {}, H, W]", cells.size(1)));
    }
    return at::adaptive_avg_pool2d(x, cells.sizes().slice(2));
  }

  std::string rows_;
  std::string columns_;
};

}  // namespace

void register_style_injectors(Registry<Injector>& all) {
  all.add<ListItem>("list_item", "Takes one item of a list.");
  all.add<SortChannels>("sort_channels",
                        "Sorts each channel of each sample over its pixels, in rising order.");
  all.add<NearestOther>("nearest_other",
                        "For each sample of `fake`, the other sample of `real` in its micro-batch "
                        "that has the least mean squared difference, summed over the maps.");
  all.add<EveryPair>("every_pair", "Pairs every sample of one key with every sample of another.");
  all.add<PairTable>("pair_table", "Lays pictures of pairs out as a table, with headings.");
}

}  // namespace lockstep
