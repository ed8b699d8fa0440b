#include "infer/outputs.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "loader/files.h"
#include "media/array.h"
#include "media/audio.h"
#include "media/raster.h"
#include "signal/picture.h"

namespace lockstep {
namespace {

// More rows than this are a spectrogram's bands or a network's features, not channels of sound.
constexpr int64_t kMostChannels = 16;

bool is_waveform(const at::Tensor& tensor, int64_t most_channels) {
  return tensor.dim() == 2 || (tensor.dim() == 3 && tensor.size(1) <= most_channels);
}

std::string wav_of(const Shown& shown) {
  const at::Tensor host = audio_of(shown);
  const auto* samples = host.const_data_ptr<float>();
  return encode_wav({.sample_rate = *shown.sample_rate,
                     .samples = {samples, samples + host.numel()},
                     .channels = host.size(0)});
}

std::string mask_png_of(const at::Tensor& classes) {
  if (classes.size(0) != 1 || classes.numel() == 0)
    fail_input("a mask must be [1, H, W], but is {}", format_shape(classes.sizes()));
  const at::Tensor host = classes.cpu();
  const auto least = host.min().item<int64_t>();
  const auto most = host.max().item<int64_t>();
  if (least < 0 || most > UINT16_MAX) {
    fail_input("a PNG holds the classes 0 to 65535, but the mask has {}; write it as an array",
               least < 0 ? least : most);
  }
  const at::Tensor narrow = host.to(at::kInt).contiguous();
  const auto* numbers = narrow.const_data_ptr<int32_t>();
  return encode_raster_png({host.size(2), host.size(1), 1, most > UINT8_MAX ? 16 : 8,
                            std::vector<uint16_t>(numbers, numbers + host.numel())});
}

std::vector<std::string> texts_of(const std::string& key, const Value& value) {
  std::vector<std::string> texts;
  for (const Value& item : value.items()) {
    if (!item.is_string())
      fail_input("text must be a list of strings, but '{}' is {}", key, value.describe());
    texts.push_back(item.string());
  }
  return texts;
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
  if (spec.kind == "text") return {.texts = texts_of(key, value)};
  at::Tensor tensor =
      value.is_number() ? at::full({1}, value.number()) : state.tensor(key).detach();
  if (tensor.dim() == 0) tensor = tensor.unsqueeze(0);
  if (!spec.like.empty()) tensor = restore_values(tensor, recipe.data.at(spec.like));
  std::optional<int64_t> rate = spec.sample_rate ? spec.sample_rate : state.sample_rate(key);
  // Stereo is told from two bands by the key's having a rate of its own, and is drawn as a batch.
  if (spec.kind == "spectrogram" && rate && is_waveform(tensor, 2)) tensor = tensor.flatten(0, -2);
  if (!rate) rate = recipe.sample_rate();
  return {tensor, rate};
}

at::Tensor audio_of(const Shown& shown) {
  const at::Tensor& tensor = shown.tensor;
  if (!is_waveform(tensor, kMostChannels) || tensor.size(0) != 1) {
    fail_input("audio must be [1, T] or [1, C, T] with at most {} channels, but is {}",
               kMostChannels, format_shape(tensor.sizes()));
  }
  if (!shown.sample_rate) fail_input("the audio's rate is not known; state its 'sample_rate'");
  return (tensor.dim() == 3 ? tensor[0] : tensor).to(at::kCPU, at::kFloat).contiguous();
}

at::Tensor class_numbers_of(const at::Tensor& tensor) {
  const at::Tensor planes = tensor.dim() == 3 ? tensor.unsqueeze(1) : tensor;
  if (planes.dim() != 4 || (!planes.is_floating_point() && planes.size(1) != 1)) {
    fail_input("a mask must be class numbers [B, H, W] or logits [B, C, H, W], but is {}",
               Value(tensor).describe());
  }
  if (planes.size(1) > 1) return planes.argmax(1);
  return (planes.is_floating_point() ? planes > 0 : planes).squeeze(1).to(at::kLong);
}

std::string ending_of(const OutputSpec& spec) {
  if (spec.kind == "audio") return ".wav";
  if (spec.kind == "text") return ".txt";
  return spec.kind == "array" ? ".npy" : ".png";
}

std::string encode_output(const OutputSpec& spec, const Shown& shown, int64_t columns,
                          bool batched) {
  const at::Tensor& tensor = shown.tensor;
  if (spec.kind == "audio") return wav_of(shown);
  if (spec.kind == "text") return fmt::format("{}\n", fmt::join(shown.texts, "\n"));
  if (spec.kind == "mask") {
    const at::Tensor classes = class_numbers_of(tensor);
    return batched ? encode_png(picture_grid(mask_colours(classes), 0, 1, columns))
                   : mask_png_of(classes);
  }
  if (spec.kind == "array") return npy_of(batched || tensor.size(0) != 1 ? tensor : tensor[0]);
  if (spec.kind == "spectrogram") {
    return encode_png(is_waveform(tensor, 1) ? waveform_spectrogram(tensor)
                                             : spectrogram_picture(tensor));
  }
  // [B, H, W] is a batch of grey pictures.
  const at::Tensor pictures = tensor.dim() == 3 ? tensor.unsqueeze(1) : tensor;
  const bool single = pictures.dim() == 4 && pictures.size(0) == 1;
  return encode_png(single ? picture_of(pictures[0], spec.range[0], spec.range[1])
                           : picture_grid(pictures, spec.range[0], spec.range[1], columns));
}

}  // namespace lockstep
