#include "models/flowavenet/flowavenet.h"

#include <ATen/ATen.h>
#include <ATen/ceil_div.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"

namespace lockstep::flowavenet {
namespace {

constexpr double kDefaultTemperature = 0.8;

bool is_batch_of(const Value& value, int64_t channels) {
  if (!value.is_tensor()) return false;
  const at::Tensor& x = value.tensor();
  return x.is_floating_point() && x.dim() == 3 && x.size(1) == channels && x.numel() > 0;
}

double checked_temperature(const Value& value) {
  if (value.is_none()) return kDefaultTemperature;
  if (value.is_number() || (value.is_tensor() && value.tensor().numel() == 1)) {
    const double number = value.is_number() ? value.number() : value.tensor().item<double>();
    if (std::isfinite(number) && number >= 0) return number;
  }
  fail_input("flowavenet: temperature must be a number that is 0 or more, but is {}",
             value.describe());
}

/// Cuts `audio` to the longest of `length`, one for all items or one each, and zeroes the rest.
at::Tensor cut_to_length(const at::Tensor& audio, const Value& length) {
  const int64_t count = length.is_tensor() ? length.tensor().numel() : 1;
  if (!(length.is_number() || length.is_tensor()) || (count != 1 && count != audio.size(0))) {
    fail_input("flowavenet: length must be one number, or one for each of {} items, but is {}",
               audio.size(0), length.describe());
  }
  const at::Tensor lengths =
      (length.is_tensor() ? length.tensor() : at::scalar_tensor(length.number(), at::kDouble))
          .to(at::kCPU, at::kDouble)
          .flatten();
  const at::Tensor wrong = (lengths != lengths.round()) | (lengths < 1) | (lengths > audio.size(2));
  if (wrong.any().item<bool>()) {
    fail_input(
        "flowavenet: length must be a whole number from 1 to the {} samples that mel covers, but "
        "is {}",
        audio.size(2), lengths.masked_select(wrong)[0].item<double>());
  }
  const auto longest = lengths.max().item<int64_t>();
  const at::Tensor beyond = at::arange(longest, lengths.options()) >= lengths.view({-1, 1, 1});
  return audio.narrow(2, 0, longest).masked_fill(beyond.to(audio.device()), 0);
}

}  // namespace

FloWaveNet::FloWaveNet(const Config& config, const Init& init)
    : NativeNetwork(init),
      config_(config),
      options_(init.options),
      upsampler_(Scope(*this) / "upsample_conv", config.upsample) {
  for (int64_t index = 0, channels = 2; index < config.blocks; ++index) {
    blocks_.emplace_back(Scope(*this) / "blocks" / index, config, index, channels);
    if (!config.splits_after(index)) channels *= 2;
  }
}

std::vector<std::string> FloWaveNet::methods() const {
  return {"forward", "synthesize", "encode", "decode"};
}

std::vector<std::string> FloWaveNet::argument_names(const std::string& method) const {
  if (method == "forward" || method == "encode") return {"audio", "mel"};
  if (method == "decode") return {"z", "mel"};
  if (method == "synthesize") return {"mel", "temperature", "length"};
  fail_input("flowavenet has no method \"{}\"; it has {}", method, fmt::join(methods(), ", "));
}

Values FloWaveNet::call(const std::string& method, const Values& arguments) {
  if (method == "synthesize") return {synthesize(arguments)};
  const Clip clip = checked_clip(method, arguments);
  if (method == "encode") return {encode(clip)};
  if (method == "decode") return {decode(clip.samples, clip.mel)};
  return likelihood(clip);
}

void FloWaveNet::initialize(const std::string& method, const std::vector<Values>& arguments,
                            const SumOverMicroBatches& sum,
                            const std::vector<std::string>& loaded) {
  // The other methods start from noise, which says nothing of the audio's level.
  if (method != "forward" && method != "encode") return;
  std::vector<Encoding> states;
  for (const Values& micro_batch : arguments) {
    const Clip clip = checked_clip(method, micro_batch);
    states.push_back(start(clip.samples, clip.mel));
  }
  for (const Block& block : blocks_) block.initialize(states, sum, loaded);
}

at::Tensor FloWaveNet::checked_mel(const Value& value) const {
  if (!is_batch_of(value, config_.mel_bands)) {
    fail_input("flowavenet: mel must be floating-point [batch, mel_bands = {}, frames], but is {}",
               config_.mel_bands, value.describe());
  }
  return value.tensor().to(options_);
}

FloWaveNet::Clip FloWaveNet::checked_clip(const std::string& method,
                                          const Values& arguments) const {
  const std::string name = argument_names(method)[0];
  if (arguments.size() != 2) {
    fail_input("flowavenet: {} takes 2 arguments ({}, mel), but got {}", method, name,
               arguments.size());
  }
  if (!is_batch_of(arguments[0], 1)) {
    fail_input("flowavenet: {} must be floating-point [batch, 1, samples], but is {}", name,
               arguments[0].describe());
  }
  const at::Tensor samples = arguments[0].tensor().to(options_);
  const at::Tensor mel = checked_mel(arguments[1]);
  const int64_t length = samples.size(2);
  const int64_t unit = config_.length_unit();
  if (length % unit != 0) {
    fail_input(
        "flowavenet: the length of {} must be a multiple of the hop ({}) and of 2^blocks ({}), but "
        "is {}; use a crop such as {}",
        name, config_.hop(), int64_t{1} << config_.blocks, length,
        std::max(unit, length / unit * unit));
  }
  const int64_t frames = length / config_.hop();
  if (mel.size(0) != samples.size(0) || (mel.size(2) != frames && mel.size(2) != frames + 1)) {
    fail_input(
        "flowavenet: for {} {}, mel must be [{}, {}, {} or {}], but is {}; the spectrogram's hop "
        "must be the product of upsample ({})",
        name, format_shape(samples.sizes()), samples.size(0), config_.mel_bands, frames, frames + 1,
        format_shape(mel.sizes()), config_.hop());
  }
  return {samples, mel.narrow(2, 0, frames)};
}

Encoding FloWaveNet::start(const at::Tensor& audio, const at::Tensor& mel) const {
  return {.x = audio, .condition = upsampler_.forward(mel)};
}

Encoding FloWaveNet::run_blocks(const Clip& clip) const {
  Encoding state = start(clip.samples, clip.mel);
  for (const Block& block : blocks_) block.forward(state);
  return state;
}

Values FloWaveNet::likelihood(const Clip& clip) const {
  Encoding state = run_blocks(clip);
  std::vector<at::Tensor> log_p = state.log_precisions;
  state.noise.push_back(state.x);
  for (const at::Tensor& noise : state.noise) log_p.push_back(noise.square().sum() * -0.5);
  const int64_t samples = clip.samples.numel();
  return {at::stack(log_p).sum() / samples - std::log(2 * std::numbers::pi) / 2,
          at::stack(state.log_determinants).sum() / samples};
}

at::Tensor FloWaveNet::encode(const Clip& clip) const {
  Encoding state = run_blocks(clip);
  at::Tensor z = state.x;
  for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
    if (block->splits()) {
      z = at::cat({z, state.noise.back()}, 1);
      state.noise.pop_back();
    }
    z = unsqueeze_time(z);
  }
  return z;
}

at::Tensor FloWaveNet::decode_at_once(at::Tensor z, const at::Tensor& mel) const {
  std::vector<at::Tensor> noise;
  for (const Block& block : blocks_) {
    z = squeeze_time(z);
    if (!block.splits()) continue;
    const auto halves = z.chunk(2, 1);
    z = halves[0];
    noise.push_back(halves[1]);
  }
  Condition condition = upsampler_.forward(mel);
  for (auto block = blocks_.rbegin(); block != blocks_.rend(); ++block) {
    z = block->inverse(z, noise, condition);
  }
  return z;
}

at::Tensor FloWaveNet::decode(const at::Tensor& z, const at::Tensor& mel, int64_t window) const {
  // A window has a margin as wide as the network's reach, so its middle is the whole clip's.
  const int64_t hop = config_.hop();
  int64_t reach = hop * static_cast<int64_t>(config_.upsample.size());
  for (size_t i = 0; i < blocks_.size(); ++i) reach += blocks_[i].reach() << (i + 1);
  const int64_t margin = at::round_up(reach, config_.length_unit());
  const int64_t step = at::round_up(std::max(window, 2 * margin), config_.length_unit());
  const int64_t length = z.size(2);
  std::vector<at::Tensor> parts;
  for (int64_t begin = 0; begin < length;) {
    const int64_t first = std::max<int64_t>(0, begin - margin);
    const int64_t last = std::min(length, begin + step + margin);
    const int64_t end = last == length ? length : begin + step;
    const at::Tensor audio =
        decode_at_once(z.slice(2, first, last), mel.slice(2, first / hop, last / hop));
    parts.push_back(audio.slice(2, begin - first, end - first));
    begin = end;
  }
  return at::cat(parts, 2);
}

at::Tensor FloWaveNet::synthesize(const Values& arguments) const {
  if (arguments.empty() || arguments.size() > 3) {
    fail_input(
        "flowavenet: synthesize takes 1 to 3 arguments (mel, temperature, length), but got {}",
        arguments.size());
  }
  at::Tensor mel = checked_mel(arguments[0]);
  const double temperature = checked_temperature(arguments.size() > 1 ? arguments[1] : Value());
  const int64_t samples = mel.size(2) * config_.hop();
  const int64_t padded = at::round_up(samples, config_.length_unit());
  if (padded > samples) mel = at::replication_pad1d(mel, {0, (padded - samples) / config_.hop()});
  const at::Tensor z = at::randn({mel.size(0), 1, padded}, options_).mul_(temperature);
  const at::Tensor audio = decode(z, mel).narrow(2, 0, samples);
  const bool whole = arguments.size() < 3 || arguments[2].is_none();
  return whole ? audio.contiguous() : cut_to_length(audio, arguments[2]);
}

}  // namespace lockstep::flowavenet
