// Injectors that run other injectors.

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "pipeline/injectors/common.h"

namespace lockstep {
namespace {

using Totals = std::function<at::Tensor(const std::string&)>;

class StepInterleave final : public Injector {
 public:
  void declare(Options& o) override {
    o.add("subinjectors", children_, "Of n injectors, step s runs number s mod n.").required();
  }
  void validate() override {
    if (children_.empty()) fail_option("subinjectors", "must list an injector, but is empty");
    const std::vector<std::string> keys = outputs();
    for (const auto& child : children_) {
      if (std::ranges::is_permutation(child->outputs(), keys)) continue;
      fail_option("subinjectors", "must all write the same keys, but one writes {} and another {}",
                  fmt::join(keys, ", "), fmt::join(child->outputs(), ", "));
    }
  }

  std::vector<std::string> inputs(int64_t step) const override {
    return active_child(step).inputs(step);
  }
  std::vector<std::string> outputs() const override { return children_.front()->outputs(); }
  std::vector<NetworkCall> calls() const override {
    std::vector<NetworkCall> all;
    for (const auto& child : children_) std::ranges::move(child->calls(), std::back_inserter(all));
    return all;
  }
  int64_t period() const override {
    int64_t steps = std::ssize(children_);
    for (const auto& child : children_) steps = std::lcm(steps, child->period());
    return steps;
  }
  std::optional<int64_t> sample_rate() const override {
    for (const auto& child : children_) {
      if (const auto rate = child->sample_rate()) return rate;
    }
    return std::nullopt;
  }

  void run(State& state, const Context& context) const override {
    Context own = context;
    own.key = context.key.fold(context.step % std::ssize(children_));
    active_child(context.step).run(state, own);
  }

  // A lone child's sums go out as they are, so that others can borrow them; several are stacked.
  bool needs_statistics() const override { return measuring_children() > 0; }
  at::Tensor measure(const State& state) const override {
    std::vector<at::Tensor> sums;
    for (const auto& child : children_) {
      if (!child->needs_statistics()) continue;
      sums.push_back(child->measure(state));
      if (sums.back().sizes() == sums.front().sizes()) continue;
      fail_input("the subinjectors that measure statistics must read tensors of one shape");
    }
    return sums.size() == 1 ? sums.front() : at::stack(sums);
  }
  void set_statistics(const Totals& totals) override {
    const bool stacked = measuring_children() > 1;
    int64_t row = 0;
    for (const auto& child : children_) {
      if (!child->needs_statistics()) {
        child->set_statistics(totals);
        continue;
      }
      const at::Tensor all = totals(outputs().front());
      const at::Tensor own = stacked && all.defined() ? all[row++] : all;
      child->set_statistics([&](const std::string& name) {
        return name == child->outputs().front() ? own : totals(name);
      });
    }
  }

 private:
  const Injector& active_child(int64_t step) const {
    return *children_[step % std::ssize(children_)];
  }
  int64_t measuring_children() const {
    return std::ranges::count_if(children_, &Injector::needs_statistics);
  }

  std::vector<std::shared_ptr<Injector>> children_;
};

// An injector whose table may leave out `in` and `out`, to use those of the table around it.
class InnerInjector {
 public:
  using Keys = std::vector<std::string>;

  /// The options `in` and `out` must be read before this option is.
  InnerInjector(const Keys& in, const Keys& out) : in_(&in), out_(&out) {}
  Injector* operator->() const { return injector_.get(); }

  static std::string type_name() { return "injector"; }
  void read(Node& node, const Place& place) {
    if (in_->empty() || out_->empty()) return;  // The enclosing table reports the missing keys.
    Node table = node;
    const bool inherits_in = inherit(table, "in", *in_);
    const bool inherits_out = inherit(table, "out", *out_);
    injector_ = Injector::registry().read(table, place);
    if (inherits_in) table.erase("in");
    if (inherits_out) table.erase("out");
    node = std::move(table);
  }

 private:
  static bool inherit(Node& table, const std::string& option, const Keys& keys) {
    const Node* type = table.find("type");
    if (type == nullptr || type->as<std::string>() == nullptr || table.find(option) != nullptr) {
      return false;
    }
    const auto& types = Injector::registry().types();
    const auto found =
        std::ranges::find(types, *type->as<std::string>(), &RegistryBase::Type::name);
    if (found == types.end() || std::ranges::count(found->options(), option, &Option::key) == 0) {
      return false;
    }
    Node::Array names;
    for (const std::string& key : keys) names.emplace_back(key, table.origin);
    table.set(option, names.size() == 1 ? names.front() : Node(names, table.origin));
    return true;
  }

  const Keys* in_;
  const Keys* out_;
  std::shared_ptr<Injector> injector_;
};

class ForEach final : public Injector {
 public:
  ForEach() = default;
  ForEach(const ForEach&) = delete;
  ForEach& operator=(const ForEach&) = delete;

  void declare(Options& o) override {
    o.add("in", in_, "The keys to slice.").required();
    o.add("out", out_, "The keys to write; whatever else the injector writes is kept too.")
        .required();
    o.add("injector", child_, "Runs on each slice; its `in` and `out` default to these.")
        .required();
    o.add("dim", dim_, "The dimension to slice, and to stack the results along.");
    o.add("aslist", as_list_, "Writes lists of the results, instead of stacking them.");
  }
  void validate() override {
    if (in_.empty() || out_.empty()) {
      fail_option(in_.empty() ? "in" : "out", "must name a key, but is empty");
    }
    std::vector<std::string> read;
    for (int64_t step = 0; step < period(); ++step) read = concat_keys(read, child_->inputs(step));
    for (const std::string& key : in_) {
      if (std::ranges::count(read, key) == 0)
        fail_option("in", "the injector never reads '{}'", key);
    }
    for (const std::string& key : out_) {
      if (std::ranges::count(outputs(), key) > 0) continue;
      fail_option("out", "the injector never writes '{}'", key);
    }
  }

  std::vector<std::string> inputs(int64_t step) const override {
    std::vector<std::string> keys = in_;
    for (std::string& key : child_->inputs(step)) {
      if (std::ranges::count(keys, key) == 0) keys.push_back(std::move(key));
    }
    return keys;
  }
  std::vector<std::string> outputs() const override { return child_->outputs(); }
  std::vector<NetworkCall> calls() const override { return child_->calls(); }
  int64_t period() const override { return child_->period(); }
  std::optional<int64_t> sample_rate() const override { return child_->sample_rate(); }

  void run(State& state, const Context& context) const override {
    std::vector<State> slices = sliced(state);
    Context own = context;
    for (int64_t i = 0; i < std::ssize(slices); ++i) {
      own.key = context.key.fold(i);
      child_->run(slices[i], own);
    }
    for (const std::string& key : outputs()) {
      state.set(key, joined(slices, key), slices.front().sample_rate(key));
    }
  }

  bool needs_statistics() const override { return child_->needs_statistics(); }
  at::Tensor measure(const State& state) const override {
    std::vector<at::Tensor> sums;
    for (const State& slice : sliced(state)) sums.push_back(child_->measure(slice));
    return at::stack(sums).sum(0);
  }
  void set_statistics(const Totals& totals) override { child_->set_statistics(totals); }

 private:
  // Returns a copy of the state for each slice, in which the keys of `in` hold that slice.
  std::vector<State> sliced(const State& state) const {
    std::vector<State> slices;
    for (const std::string& key : in_) {
      const at::Tensor& x = state.tensor(key);
      const std::vector<at::Tensor> parts = x.unbind(checked_dim(key, x, dim_));
      if (slices.empty()) slices.assign(parts.size(), state);
      if (parts.empty() || parts.size() != slices.size()) {
        fail_shape(
            key, x,
            fmt::format("of size {} in dimension {}", std::max<size_t>(slices.size(), 1), dim_));
      }
      for (size_t i = 0; i < parts.size(); ++i)
        slices[i].set(key, parts[i], state.sample_rate(key));
    }
    return slices;
  }

  Value joined(const std::vector<State>& slices, const std::string& key) const {
    Values results;
    for (const State& slice : slices) results.push_back(slice.at(key));
    if (as_list_ || !std::ranges::all_of(results, &Value::is_tensor)) return results;
    const Value list = std::move(results);
    const std::vector<at::Tensor> tensors = list.tensors();
    for (const at::Tensor& tensor : tensors) {
      if (tensor.sizes() == tensors.front().sizes()) continue;
      fail_input("the results for '{}' differ in shape, {}; set aslist = true", key,
                 list.describe());
    }
    // A result of few dimensions, such as a label or a loss, is stacked at its nearest end.
    const int64_t rank = tensors.front().dim();
    return at::stack(tensors, std::clamp(dim_, -rank - 1, rank));
  }

  std::vector<std::string> in_;
  std::vector<std::string> out_;
  InnerInjector child_{in_, out_};
  int64_t dim_ = 1;
  bool as_list_ = false;
};

}  // namespace

void register_nesting_injectors(Registry<Injector>& all) {
  all.add<StepInterleave>("step_interleave", "Runs one of several injectors, each in its turn.");
  all.add<ForEach>("for_each", "Runs an injector on each slice of a dimension.");
}

}  // namespace lockstep
