// Chooses how each key of a micro-batch is shown, and draws it.
#include "tools/preview.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "media/audio.h"
#include "signal/picture.h"
#include "tools/preview_keys.h"

namespace lockstep {
namespace {

constexpr int64_t kFewestPreviewed = 16;
constexpr int64_t kMostPreviewed = 32;
constexpr int64_t kPreviewSide = 256;
constexpr int64_t kSpectrogramWidth = 384;
constexpr int64_t kSpectrogramHeight = 128;
constexpr int64_t kMostListedValues = 8;

// Resizes float32 [C, H, W]. Enlarged pixels stay sharp.
at::Tensor resized_tile(const at::Tensor& x, int64_t height, int64_t width) {
  const at::Tensor batch = x.unsqueeze(0);
  return height < x.size(1) || width < x.size(2)
             ? at::adaptive_avg_pool2d(batch, {height, width})[0]
             : at::_upsample_nearest_exact2d(batch, {height, width})[0];
}

at::Tensor fitted_tile(const at::Tensor& x) {
  const int64_t longer = std::max(x.size(1), x.size(2));
  const auto scaled = [&](int64_t dim) {
    return std::max<int64_t>(x.size(dim) * kPreviewSide / longer, 1);
  };
  return resized_tile(x, scaled(1), scaled(2));
}

// Draws the true part of a clip at its share of the tile's width, and the padding in grey.
Image clip_tile(Image drawn, int64_t length, int64_t padded_length) {
  const at::Tensor colours =
      at::from_blob(drawn.pixels.data(), {drawn.height, drawn.width, 3}, at::kByte);
  const int64_t width = std::max<int64_t>(kSpectrogramWidth * length / padded_length, 1);
  const at::Tensor tile = resized_tile(colours.permute({2, 0, 1}) / 255, kSpectrogramHeight, width);
  return picture_of(at::constant_pad_nd(tile, {0, kSpectrogramWidth - width}, 0.75));
}

class BatchPainter {
 public:
  BatchPainter(const Recipe& recipe, const Dataset& data, const MicroBatch& batch,
               PreparedBatch prepared, Preview& preview)
      : recipe_(recipe),
        data_(data),
        batch_(batch),
        prepared_(std::move(prepared)),
        preview_(preview),
        samples_(std::min(batch.samples, kMostPreviewed - std::ssize(preview.samples))) {}

  void paint() {
    caption_data();
    std::vector<std::string> masks;
    for (const std::string& key : prepared_.used) {
      const Value& value = state().at(key);
      if (!value.is_tensor() || value.tensor().dim() == 0 || value.tensor().numel() == 0 ||
          value.tensor().size(0) != batch_.samples) {
        continue;
      }
      const at::Tensor& x = value.tensor();
      const KeySource& source = prepared_.sources.at(key);
      if (!recipe_.data.contains(source.data_key)) {
        if (key != source.data_key && x.is_floating_point()) caption_values(key);
      } else if (!source.sound.empty()) {
        add_audio(key, source);
      } else if (x.dim() == 3 && !x.is_floating_point()) {
        masks.push_back(key);
      } else if (x.dim() == 3 || x.dim() == 4) {
        add_pictures(key, source);
      } else {
        caption_values(key);
      }
    }
    for (const std::string& key : masks) add_masks(key);
    std::ranges::move(samples_, std::back_inserter(preview_.samples));
  }

 private:
  const State& state() const { return prepared_.state; }
  int64_t count() const { return std::ssize(samples_); }

  void caption_data() {
    for (const auto& [table, origins] : batch_.origins) {
      if (!recipe_.data.at(table).paired_with.empty()) continue;
      for (int64_t b = 0; b < count(); ++b) samples_[b].captions.push_back(origins[b].name);
    }
    for (const auto& [key, texts] : batch_.texts) {
      for (int64_t b = 0; b < count(); ++b) samples_[b].captions.push_back(key + ": " + texts[b]);
    }
    for (const auto& [key, tensor] : batch_.tensors) {
      if (!recipe_.data.contains(key) && !key.ends_with("_length")) caption_values(key);
    }
  }

  void caption_values(const std::string& key) {
    const std::string& data_key = prepared_.sources.at(key).data_key;
    const std::vector<std::string> names = data_.class_names(data_key);
    const at::Tensor& x = state().tensor(key);
    const auto name_of_class = [&](int64_t label) {
      return label >= 0 && label < std::ssize(names) ? names[label] : std::to_string(label);
    };
    const bool has_shares = x.dim() == 2 && (!names.empty() || data_key.ends_with("_label"));
    for (int64_t b = 0; b < count(); ++b) {
      const at::Tensor row = x[b].flatten().to(at::kDouble).contiguous();
      const auto values = host_values<double>(row);
      std::vector<std::string> parts;
      for (int64_t i = 0; i < row.numel() && std::ssize(parts) <= kMostListedValues; ++i) {
        if (!has_shares) {
          parts.push_back(x.is_floating_point() ? fmt::format("{:.4g}", values[i])
                                                : name_of_class(static_cast<int64_t>(values[i])));
        } else if (values[i] >= 0.005) {
          parts.push_back(name_of_class(i) +
                          (values[i] == 1 ? "" : fmt::format(" {:.2f}", values[i])));
        }
      }
      if (std::ssize(parts) > kMostListedValues) parts.back() = "...";
      if (parts.empty()) parts.emplace_back("(none)");
      samples_[b].captions.push_back(fmt::format("{}: {}", key, fmt::join(parts, ", ")));
    }
  }

  void add_pictures(const std::string& key, const KeySource& source) {
    at::Tensor x = source.restore(state().tensor(key).to(at::kFloat)).narrow(0, 0, count());
    if (x.dim() == 3) x = x.unsqueeze(1);
    if (x.size(1) != 1 && x.size(1) != 3) {
      const int64_t shown = x.size(1) > 3 ? 3 : 1;
      preview_.notes.insert(
          fmt::format("'{}' shows {} of its {} channels.", key, shown, x.size(1)));
      x = x.narrow(1, 0, shown);
    }
    const at::Tensor finite = x.nan_to_num(0, 0, 0);
    const at::Tensor outside = finite.lt(-0.02).logical_or(finite.gt(1.02));
    if (outside.to(at::kFloat).mean().item<double>() > 0.05 || finite.max().item<double>() < 0.1) {
      preview_.notes.insert(
          fmt::format("'{}' does not span 0 to 1, so each channel is stretched to that.", key));
      const at::Tensor low = finite.amin({0, 2, 3}, true);
      x = (x - low) / (finite.amax({0, 2, 3}, true) - low).clamp_min(1e-12);
    }
    for (int64_t b = 0; b < count(); ++b) {
      const at::Tensor& tile = tiles_[group_of(key)].emplace_back(fitted_tile(x[b].clamp(0, 1)));
      samples_[b].pictures.emplace_back(key, picture_of(tile));
    }
  }

  // Returns the table that the key's own is paired with, or else its own.
  std::string group_of(const std::string& key) const {
    const std::string& table = prepared_.sources.at(key).data_key;
    const std::string& leader = recipe_.data.at(table).paired_with;
    return leader.empty() ? table : leader;
  }

  void add_masks(const std::string& key) {
    const at::Tensor masks = state().tensor(key).narrow(0, 0, count()).to(at::kLong);
    const at::Tensor classes = std::get<0>(at::_unique(masks));
    for (const int64_t label : host_values(classes)) {
      if (label <= 0) continue;
      preview_.mask_colours[label] = picture_of(mask_colours(at::full({1, 1, 1}, label))[0]);
    }
    preview_.notes.insert("A mask's class 0 is left clear.");
    const std::vector<at::Tensor>& partners = tiles_[group_of(key)];
    for (int64_t b = 0; b < count(); ++b) {
      const at::Tensor mask = masks.narrow(0, b, 1);
      const at::Tensor cover = mask.ne(0).to(at::kFloat) * (partners.empty() ? 1 : 0.65);
      at::Tensor tile = at::cat({mask_colours(mask)[0] * cover, cover});
      tile = partners.empty() ? fitted_tile(tile)
                              : resized_tile(tile, partners[b].size(1), partners[b].size(2));
      at::Tensor laid = tile.narrow(0, 0, 3);
      // The partner is grey, so that every colour is a class's.
      if (!partners.empty()) laid = laid + (partners[b].mean(0, true) * (1 - tile[3]));
      samples_[b].pictures.emplace_back(key, picture_of(laid));
    }
  }

  void add_audio(const std::string& key, const KeySource& source) {
    constexpr int64_t kMostChannels = 8;  // More rows than these are taken for bands.
    const at::Tensor& x = state().tensor(key);
    const bool has_bands =
        key != source.sound && x.is_floating_point() && x.dim() > 2 && x.size(-2) > kMostChannels;
    if (has_bands) add_spectrograms(key);
    const at::Tensor& clips = state().tensor(source.sound);
    const auto rate = state().sample_rate(source.sound);
    if (!rate || clips.dim() < 2 || clips.dim() > 3 || !x.is_floating_point()) return;
    const bool is_new = heard_.insert(source.sound).second;
    const at::Tensor all = prepared_.sources.at(source.sound).restore(clips.to(at::kFloat));
    const Padding padding = state().padding(source.sound);
    for (int64_t b = 0; b < count(); ++b) {
      const at::Tensor clip = padding.crop(all, b).contiguous();
      if (!has_bands && (is_new || key == source.sound)) {
        const at::Tensor mono = clip.dim() == 3 ? clip.mean(1) : clip;
        samples_[b].pictures.emplace_back(
            source.sound, clip_tile(waveform_spectrogram(mono), clip.size(-1), clips.size(-1)));
      }
      if (!is_new) continue;
      const auto values = host_values<float>(clip);
      samples_[b].sounds.emplace_back(source.sound,
                                      encode_wav({.sample_rate = *rate,
                                                  .samples = {values.begin(), values.end()},
                                                  .channels = clip.dim() == 3 ? clip.size(1) : 1}));
    }
  }

  void add_spectrograms(const std::string& key) {
    const at::Tensor& x = state().tensor(key);
    const Padding padding = state().padding(key);
    const bool bands_last = padding.lengths().contains(x.dim() - 2);
    for (int64_t b = 0; b < count(); ++b) {
      const at::Tensor own = bands_last ? padding.crop(x, b).mT() : padding.crop(x, b);
      if (own.numel() == 0) continue;
      samples_[b].pictures.emplace_back(
          key, clip_tile(spectrogram_picture(own.reshape({1, -1, own.size(-1)})), own.size(-1),
                         x.size(bands_last ? -2 : -1)));
    }
  }

  const Recipe& recipe_;
  const Dataset& data_;
  const MicroBatch& batch_;
  PreparedBatch prepared_;
  Preview& preview_;
  std::vector<PreviewSample> samples_;
  std::map<std::string, std::vector<at::Tensor>> tiles_;  // By group, the first key's come first.
  std::set<std::string> heard_;
};

}  // namespace

Preview make_preview(const Recipe& recipe, const Dataset& data, const Runner& runner) {
  const c10::NoGradGuard no_grad;
  const RunOptions& run = recipe.run;
  Preview preview;
  for (int64_t number = 0; std::ssize(preview.samples) < kFewestPreviewed; ++number) {
    const int64_t step = run.first_step + (number / run.micro_batches());
    const int64_t index = number % run.micro_batches();
    const MicroBatch batch =
        data.training(run.seed, (step * run.batch) + (index * run.micro_batch), run.micro_batch);
    const Pass pass = training_pass(run, step, index, batch);
    BatchPainter(recipe, data, batch, prepare_for_networks(recipe, runner, batch, pass), preview)
        .paint();
  }
  return preview;
}

}  // namespace lockstep
