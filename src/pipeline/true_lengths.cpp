#include "pipeline/true_lengths.h"

#include <ATen/ATen.h>

#include "pipeline/injectors/common.h"

namespace lockstep {

std::vector<std::string> TrueLengths::added_to(std::vector<std::string> keys) const {
  if (!key.empty()) keys.push_back(key);
  return keys;
}

at::Tensor TrueLengths::along(const State& state, const std::string& sequences, int64_t dim) const {
  const at::Tensor& x = state.tensor(sequences);
  const std::string name = key.empty() ? sequences + "_length" : key;
  if (key.empty() && !state.has(name)) return state.padding(sequences).lengths_along(x, dim);
  const at::Tensor& lengths = state.tensor_preferring_host(name);
  if (lengths.dim() != 1 || lengths.size(0) != x.size(0) || lengths.is_floating_point())
    fail_shape(name, lengths, fmt::format("int64 [{}], a length for each clip", x.size(0)));
  return lengths.to(at::kLong).clamp(0, x.size(dim));
}

void FrameScores::declare(Options& options) {
  options.add("lengths", lengths_.key,
              "The key of each sample's true frames; by default the scores' KEY_length, or where "
              "their padding starts.");
  options
      .add("class_dim", class_dim_,
           "2 for scores [B, frames, classes], and 1 for [B, classes, frames].")
      .at_least(1)
      .at_most(2);
}

at::Tensor FrameScores::scores(const State& state, const std::string& key) const {
  const at::Tensor& x = state.tensor(key);
  if (x.dim() != 3 || !x.is_floating_point() || x.numel() == 0) {
    fail_shape(key, x,
               class_dim_ == 2 ? "scores [B, frames, classes]" : "scores [B, classes, frames]");
  }
  return class_dim_ == 2 ? x : x.transpose(1, 2);
}

at::Tensor FrameScores::frames(const State& state, const std::string& key) const {
  const int64_t frame_dim = 3 - class_dim_;
  const bool stated = !lengths_.key.empty() || state.has(key + "_length");
  if (!stated && state.padding(key).lengths().contains(class_dim_)) {
    fail_input("'{}' is {}, and has its frames in dimension {}; set class_dim = {}", key,
               state.at(key).describe(), class_dim_, frame_dim);
  }
  // `along` would cut lengths that count the network's input, and so hide the mistake.
  if (stated) {
    const std::string name = lengths_.key.empty() ? key + "_length" : lengths_.key;
    const at::Tensor& given = state.tensor_preferring_host(name);
    const int64_t size = state.tensor(key).size(frame_dim);
    if (given.is_cpu() && given.numel() > 0) {
      const at::Tensor most = given.max().to(at::kLong);
      if (host_values(most)[0] > size) {
        fail_input(
            "'{}' holds the length {}, but '{}' has {} frames; it must count the network's output "
            "frames, and class_dim must be right",
            name, host_values(most)[0], key, size);
      }
    }
  }
  return lengths_.along(state, key, frame_dim);
}

void set_length_key(State& state, const std::string& key, const at::Tensor& lengths) {
  state.set(key + "_length", to_device_of(lengths, state.tensor(key)));
  if (lengths.is_cpu()) state.set_host_copy(key + "_length", lengths);
}

}  // namespace lockstep
