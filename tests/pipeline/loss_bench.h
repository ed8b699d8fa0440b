#pragma once

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include "pipeline/loss.h"
#include "support/files.h"

namespace lockstep::loss_tests {

/// Returns float64 sin(rate * n^2 + 1) for n = 0, 1, ..., which is easy to make in PyTorch too.
inline at::Tensor chirp(at::IntArrayRef shape, double rate) {
  const at::Tensor n = at::arange(c10::multiply_integers(shape), at::kDouble);
  return (rate * n * n + 1).sin().view(shape);
}

inline at::Tensor doubles(std::initializer_list<double> values, at::IntArrayRef shape = {-1}) {
  return at::tensor(values, at::kDouble).view(shape);
}

inline std::shared_ptr<Loss> read_loss(const std::string& table) {
  Node node = parse_toml("loss = {" + table + "}");
  Problems problems;
  std::shared_ptr<Loss> loss;
  read_option(*node.find("loss"), Place{problems, "loss"}, loss);
  problems.throw_if_any();
  return loss;
}

/// Runs a loss as the engine would, giving it only the keys and calls that it declares.
struct LossBench {
  State state;
  Key key{1};
  std::function<Values(const Values&)> network;
  std::map<std::string, double> reports;

  at::Tensor compute(const std::string& table) {
    const auto loss = read_loss(table);
    State declared;
    for (const std::string& name : loss->inputs(0)) {
      declared.set(name, state.at(name), state.sample_rate(name));
    }
    Context context{.key = key};
    context.call = [&](const NetworkCall& call, const Values& arguments, const auto& /*named*/) {
      EXPECT_EQ(call.network, loss->calls().at(0).network);
      EXPECT_EQ(call.method, loss->calls().at(0).method);
      return network(arguments);
    };
    context.report = [&](const std::string& name, const Term& term) {
      reports[name] = term.mean.item<double>();
    };
    at::Tensor value = add_terms(loss->compute(declared, context));
    EXPECT_EQ(value.dim(), 0);
    return value;
  }
  double value(const std::string& table) { return compute(table).item<double>(); }
  /// Computes a loss that compares the keys "fake" and "real".
  at::Tensor compare(const std::string& type, const std::string& more = "") {
    return compute(fmt::format("type = '{}', fake = 'fake', real = 'real'{}{}", type,
                               more.empty() ? "" : ", ", more));
  }
  double compared(const std::string& type, const std::string& more = "") {
    return compare(type, more).item<double>();
  }
  void set(Value fake, Value real) {
    state.set("fake", std::move(fake));
    state.set("real", std::move(real));
  }
};

}  // namespace lockstep::loss_tests
