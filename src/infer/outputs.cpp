#include "infer/outputs.h"

#include <ATen/ATen.h>

#include "loader/files.h"
#include "media/array.h"
#include "media/audio.h"
#include "signal/picture.h"

namespace lockstep {
namespace {

bool is_waveform(const at::Tensor& tensor) {
  return tensor.dim() == 2 || (tensor.dim() == 3 && tensor.size(1) == 1);
}

std::string wav_of(const Shown& shown) {
  if (!is_waveform(shown.tensor) || shown.tensor.size(0) != 1) {
    fail_input("audio must be [1, 1, T] or [1, T], but is {}", format_shape(shown.tensor.sizes()));
  }
  if (!shown.sample_rate) fail_input("the audio's rate is not known; state its 'sample_rate'");
  const at::Tensor host = shown.tensor.to(at::kCPU, at::kFloat).contiguous();
  const auto* samples = host.const_data_ptr<float>();
  return encode_wav({*shown.sample_rate, {samples, samples + host.numel()}});
}

std::string npy_of(const at::Tensor& tensor) {
  const bool floats = tensor.is_floating_point();
  const at::Tensor host = tensor.to(at::kCPU, floats ? at::kFloat : at::kLong).contiguous();
  return encode_npy({floats ? ElementType::kFloat32 : ElementType::kInt64,
                     host.sizes().vec(),
                     {static_cast<const char*>(host.const_data_ptr()), host.nbytes()}});
}

}  // namespace

Shown show_key(const Recipe& recipe, const std::string& name, const OutputSpec& spec,
               const State& state) {
  const std::string key = spec.key_or(name);
  const Value& value = state.at(key);
  at::Tensor tensor =
      value.is_number() ? at::full({1}, value.number()) : state.tensor(key).detach();
  if (tensor.dim() == 0) tensor = tensor.unsqueeze(0);
  if (!spec.like.empty()) tensor = restore_values(tensor, recipe.data.at(spec.like));
  std::optional<int64_t> rate = spec.sample_rate ? spec.sample_rate : state.sample_rate(key);
  if (!rate) rate = recipe.sample_rate();
  return {tensor, rate};
}

std::string ending_of(const OutputSpec& spec) {
  if (spec.kind == "audio") return ".wav";
  return spec.kind == "array" ? ".npy" : ".png";
}

std::string encode_output(const OutputSpec& spec, const Shown& shown, int64_t columns,
                          bool batched) {
  const at::Tensor& tensor = shown.tensor;
  if (spec.kind == "audio") return wav_of(shown);
  if (spec.kind == "array") return npy_of(batched || tensor.size(0) != 1 ? tensor : tensor[0]);
  if (spec.kind == "spectrogram") {
    return encode_png(is_waveform(tensor) ? waveform_spectrogram(tensor)
                                          : spectrogram_picture(tensor));
  }
  // [B, H, W] is a batch of grey pictures.
  const at::Tensor pictures = tensor.dim() == 3 ? tensor.unsqueeze(1) : tensor;
  const bool single = pictures.dim() == 4 && pictures.size(0) == 1;
  return encode_png(single ? picture_of(pictures[0], spec.range[0], spec.range[1])
                           : picture_grid(pictures, spec.range[0], spec.range[1], columns));
}

}  // namespace lockstep
