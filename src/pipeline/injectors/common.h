#pragma once

// Base classes and helpers for injectors.

#include <ATen/ops/tensor.h>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "pipeline/injector.h"

namespace lockstep {

/// An injector whose options `in` and `out` each name one key. One that reads or writes further
/// keys overrides `inputs` or `outputs`.
class InOutInjector : public Injector {
 public:
  /// Declares `in` and `out`. An override first calls this, or `declare_keys` to describe them.
  void declare(Options& o) override { declare_keys(o, "The key to read."); }
  std::vector<std::string> inputs(int64_t /*step*/) const override { return {in_}; }
  std::vector<std::string> outputs() const override { return {out_}; }

 protected:
  void declare_keys(Options& o, std::string in_doc, std::string out_doc = "The key to write.");

  std::string in_;
  std::string out_;
};

/// An injector that writes a function of the tensor `in` to `out`.
class UnaryInjector : public InOutInjector {
 public:
  void run(State& state, const Context& context) const override;

 protected:
  virtual at::Tensor apply(const at::Tensor& x, const Context& context) const = 0;
  /// Says whether the result of audio is audio of the same sample rate.
  virtual bool keeps_sample_rate() const { return true; }
};

/// An option that names the keys to write: one, or a list of distinct ones.
struct OutputKeys {
  std::vector<std::string> names;
  bool lone = false;  ///< Whether the recipe gives one key without brackets.

  /// Gives each key its value. A lone key takes several values as one list. `source` names where
  /// they come from, for the `InputError` that a wrong count throws.
  void assign(State& state, Values values, std::string_view source) const;
  /// Blames the option `out` unless it names as many keys as `in` does.
  void require_one_for_each(const std::vector<std::string>& in) const;

  static std::string type_name() { return "key or list of keys"; }
  void read(Node& node, const Place& place);
};

/// The option `out` of a call: the keys to write, and the results that they take.
struct CallOutputs {
  static constexpr const char* kDoc =
      "The keys for its results: by name for a dict, dataclass or named tuple, else by position.";

  OutputKeys keys;
  ResultChoice choice;

  static std::string type_name() { return "key, list of keys, or table of key = result"; }
  void read(Node& node, const Place& place);
};

/// Throws "'key' must be `expected`, but is float32 [2, 3]".
[[noreturn]] void fail_shape(const std::string& key, const at::Tensor& x,
                             std::string_view expected);

/// Wraps a negative `dim`. Throws `InputError` if `x`, named `key`, has no such dimension.
int64_t checked_dim(const std::string& key, const at::Tensor& x, int64_t dim);

/// Returns the keys' tensors, which must agree in type and in every dimension but `free_dim`.
std::vector<at::Tensor> matching_tensors(const State& state, const std::vector<std::string>& keys,
                                         std::optional<int64_t> free_dim = {});
/// Returns the sample rate of the keys that have one, and throws `InputError` if they differ.
std::optional<int64_t> common_sample_rate(const State& state, const std::vector<std::string>& keys);

/// Marks a result whose padding no lengths can describe. If `source` in `before` has padding, then
/// asking for that of `key` throws. `why` ends the sentence "'key' holds padding that ...".
void lose_padding(State& state, const std::string& key, const State& before,
                  const std::string& source, std::string_view why);

/// Copies host values to `device`, without waiting for the work queued there.
template <class T>
at::Tensor on_device(const std::vector<T>& values, at::Device device) {
  constexpr at::ScalarType kType = c10::CppTypeToScalarType<T>::value;
  return at::tensor(values, kType).to(device, kType, /*non_blocking=*/true);
}

/// Reshapes `index` [B, n] to broadcast against `x` [B, ...], with n along `dim`.
at::Tensor along_dim(const at::Tensor& index, const at::Tensor& x, int64_t dim);
/// Gathers from each sample b the elements `index[b]` along `dim`, which is positive.
at::Tensor gather_per_sample(const at::Tensor& x, int64_t dim, const at::Tensor& index);

}  // namespace lockstep
