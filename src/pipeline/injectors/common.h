#pragma once

// What the injectors of this folder share.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "pipeline/injector.h"

namespace lockstep {

/// An injector from the tensor `in` to the tensor `out`.
class UnaryInjector : public Injector {
 public:
  /// An override calls this first.
  void declare(Options& options) override;
  std::vector<std::string> inputs(int64_t /*step*/) const override { return {in_}; }
  std::vector<std::string> outputs() const override { return {out_}; }
  void run(State& state, const Context& context) const override;

 protected:
  virtual at::Tensor apply(const at::Tensor& x, const Context& context) const = 0;
  /// Whether audio stays audio of the same rate.
  virtual bool keeps_sample_rate() const { return true; }

  std::string in_;
  std::string out_;
};

/// An option that names the keys to write: one, or a list of distinct ones.
struct OutputKeys {
  std::vector<std::string> names;
  bool lone = false;  ///< Written without brackets.

  /// Gives each key its value. A lone key takes several values as one list. `source` names where
  /// they come from, for the `InputError` that a wrong count throws.
  void assign(State& state, Values values, std::string_view source) const;

  static std::string type_name() { return "key or list of keys"; }
  void read(Node& node, const Place& place);
};

/// Throws "'key' must be `expected`, but is float32 [2, 3]".
[[noreturn]] void fail_shape(const std::string& key, const at::Tensor& x,
                             std::string_view expected);

/// `dim` counted from the front; throws `InputError` if `x`, named `key`, has no such dimension.
int64_t checked_dim(const std::string& key, const at::Tensor& x, int64_t dim);

/// The keys' tensors, which must agree in type and in every dimension but `free_dim`.
std::vector<at::Tensor> matching_tensors(const State& state, const std::vector<std::string>& keys,
                                         std::optional<int64_t> free_dim = {});
/// The rate of those keys that have one; throws `InputError` if they differ.
std::optional<int64_t> common_sample_rate(const State& state, const std::vector<std::string>& keys);

/// For a result whose padding lies where no lengths can describe it: whatever needs that padding is
/// refused if `source` of `before` has any. `why` ends the sentence "'key' holds padding that ...".
void lose_padding(State& state, const std::string& key, const State& before,
                  const std::string& source, std::string_view why);

/// Host values on `device`, without waiting for the work queued there.
at::Tensor on_device(const std::vector<int64_t>& values, at::Device device);
at::Tensor on_device(const std::vector<double>& values, at::Device device);

/// `index` [B, n] shaped to broadcast against `x` [B, ...], with n along `dim`.
at::Tensor along_dim(const at::Tensor& index, const at::Tensor& x, int64_t dim);
/// Sample b's elements `index[b]` along `dim`, which is positive.
at::Tensor gather_per_sample(const at::Tensor& x, int64_t dim, const at::Tensor& index);

}  // namespace lockstep
