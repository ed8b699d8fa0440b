#include "tools/report_media.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "core/json.h"
#include "core/log.h"
#include "core/text.h"
#include "media/audio.h"
#include "media/image.h"
#include "media/raster.h"
#include "media/resize.h"
#include "run/folder.h"
#include "signal/picture.h"
#include "store/inspection.h"
#include "tools/html.h"
#include "tools/summary_text.h"

namespace lockstep {
namespace {

using WorstJson = nlohmann::ordered_json;

constexpr size_t kWorstItemsShown = 12;
constexpr int64_t kThumbnailSide = 256;
constexpr int64_t kLongestClipSeconds = 30;

std::string media_note(std::string_view text) {
  return fmt::format(R"(<p class="note">{}</p>)", escape_html(text));
}

std::optional<int64_t> step_of_summary_line(const ComparedRun& run, const char* line) {
  if (!run.summary.contains(line)) return std::nullopt;
  return run.summary.at(line).at("step").get<int64_t>();
}

// Lists the pictures and sounds of one [samples] table by step, each picture before its clips.
std::map<int64_t, std::vector<fs::path>> sample_files(const fs::path& folder) {
  std::map<int64_t, std::vector<fs::path>> files;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    if (!matches_any({"step-*.png", "step-*.wav"}, name)) continue;
    const size_t start = name.find('-') + 1;
    const auto step = parse_step(name.substr(start, name.find_first_of("-.", start) - start));
    if (step) files[*step].push_back(entry.path());
  }
  const auto order = [](const fs::path& file) { return std::pair(file.native().size(), file); };
  for (auto& [step, paths] : files) std::ranges::sort(paths, {}, order);
  return files;
}

std::string sample_figure(const std::vector<fs::path>& files, const std::string& caption,
                          MediaRoom& room) {
  std::string html = fmt::format("<figure><figcaption>{}</figcaption>", caption);
  for (const fs::path& file : files) {
    try {
      // A file that cannot fit is not even read.
      const bool fits = std::cmp_less_equal(InputFile(file).size(), room.bytes);
      html += fits ? room.embed(read_file(file), file.filename()) : room.leave_out();
    } catch (const InputError& error) {
      html += media_note(error.what());
    }
  }
  return html + "</figure>";
}

// Finds the stores that hold a table's validation items.
std::vector<fs::path> validated_stores(const Node& recipe, const std::string& key) {
  const Node* data = recipe.find("data");
  const Node* table = data != nullptr ? data->find(key) : nullptr;
  const Node* stores = table != nullptr ? table->find("store") : nullptr;
  if (stores == nullptr) return {};
  const Node* held_out = table->find("validation");
  const auto* other = held_out != nullptr ? held_out->as<std::string>() : nullptr;
  std::error_code forbidden;
  if (other != nullptr && !fs::is_regular_file(*other, forbidden)) return {*other};
  std::vector<fs::path> folders;
  const auto* list = stores->as<Node::Array>();
  for (const Node& store : list != nullptr ? *list : Node::Array{*stores}) {
    if (const auto* folder = store.as<std::string>()) folders.emplace_back(*folder);
  }
  return folders;
}

// Shows the items of one data table, from its stores as they are now.
class ItemViewer {
 public:
  ItemViewer(const Node& recipe, const std::string& table) {
    try {
      const std::vector<fs::path> folders = validated_stores(recipe, table);
      if (!folders.empty()) store_ = std::make_unique<Store>(folders, StoreOptions());
    } catch (const InputError& error) {
      problem_ = fmt::format("The items cannot be shown: {}", error.what());
    }
  }

  const std::string& problem() const { return problem_; }

  std::string html(const WorstJson& entry, MediaRoom& room) {
    if (!store_ || store_->kind() == StoreKind::kArray) return "";
    try {
      const std::string name = entry.at("name");
      const int64_t item = find(name, entry.value("item", int64_t{-1}));
      const std::string file = encode_item(*store_, item, false);
      if (store_->kind() == StoreKind::kAudio) return clip(file, name, room);
      const bool is_mask = store_->kind() == StoreKind::kMask;
      return room.embed(thumbnail(is_mask ? coloured_mask(file) : decode_image(file)), name);
    } catch (const InputError& error) {
      return media_note(error.what());
    }
  }

 private:
  // The number stands unless the store was packed again, or another before it has grown.
  int64_t find(const std::string& name, int64_t number) {
    if (number >= 0 && number < store_->size() && store_->name(number) == name) return number;
    if (!names_) names_ = store_->names();
    const auto& all = names_->views;
    const auto count = std::ranges::count(all, name);
    if (count == 0) fail_input("no longer in the store");
    if (count > 1) fail_input("the stores have {} items of this name", count);
    return std::ranges::find(all, name) - all.begin();
  }

  static Image coloured_mask(const std::string& png) {
    const Raster mask = decode_mask(png);
    const at::Tensor classes =
        at::tensor(std::vector<int64_t>(mask.samples.begin(), mask.samples.end()));
    return picture_of(mask_colours(classes.view({1, mask.height, mask.width}))[0]);
  }

  static std::string thumbnail(const Image& image) {
    const int64_t side = std::max(image.width, image.height);
    if (side <= kThumbnailSide / 2) return encode_png(image);
    const auto shrunk = [&](int64_t size) {
      return std::max<int64_t>(1, size * std::min(side, kThumbnailSide) / side);
    };
    const PixelSize size{shrunk(image.height), shrunk(image.width)};
    constexpr int kQuality = 85;
    return encode_jpeg({size.width, size.height,
                        resize_rgb(image.pixels.data(), {image.height, image.width}, size)},
                       kQuality);
  }

  static std::string clip(const std::string& wav, const std::string& name, MediaRoom& room) {
    Audio audio = decode_audio(wav);
    const int64_t most = kLongestClipSeconds * audio.sample_rate;
    const bool is_cut = std::ssize(audio.samples) > most;
    if (is_cut) audio.samples.resize(static_cast<size_t>(most));
    return room.embed(encode_wav(audio, WavSamples::kInt16), name) +
           (is_cut ? media_note(fmt::format("the first {} seconds", kLongestClipSeconds)) : "");
  }

  std::unique_ptr<Store> store_;
  std::optional<NameList> names_;
  std::string problem_;
};

std::string item_facts(const WorstJson& entry) {
  std::string html;
  for (const auto& [key, value] : entry.items()) {
    if (key == "name" || key == "item") continue;
    // A transcript may well be empty, but a picture has neither text.
    const bool is_blank = value.is_string() && value.get<std::string>().empty();
    if (is_blank && entry.value("prediction", "").empty() && entry.value("target", "").empty())
      continue;
    html += fmt::format("<dt>{}</dt><dd>{}</dd>", escape_html(key),
                        escape_html(metric_text(key, value)));
  }
  return fmt::format(R"(<b>{}</b><dl>{}</dl>)", escape_html(entry.at("name").get<std::string>()),
                     html);
}

// The metrics take turns, so that each has media for its very worst items if room runs out.
std::map<std::string, std::string> rankings_html(const ComparedRun& run, const WorstJson& record,
                                                 const std::string& which, MediaRoom& room) {
  std::map<std::string, ItemViewer> viewers;
  std::map<std::string, std::string> pages;
  for (size_t place = 0; place < kWorstItemsShown; ++place) {
    for (const auto& [metric, ranking] : record.at("metrics").items()) {
      const WorstJson& worst = ranking.at("worst");
      if (place >= worst.size()) continue;
      const std::string table = ranking.value("table", "");
      ItemViewer& viewer = viewers.try_emplace(table, run.recipe, table).first->second;
      std::string& html = pages[metric];
      if (place == 0) {
        html = media_note(
                   fmt::format("The worst {} of {} items, in the {} validation, at step {}. {}",
                               std::min(worst.size(), kWorstItemsShown),
                               format_count(ranking.at("items").get<int64_t>()), which,
                               format_count(record.at("step").get<int64_t>()), viewer.problem())) +
               R"(<ol class="items">)";
      }
      html += fmt::format("<li>{}{}</li>\n", viewer.html(worst.at(place), room),
                          item_facts(worst.at(place)));
    }
  }
  for (auto& [metric, html] : pages) html += "</ol>";
  return pages;
}

}  // namespace

std::string MediaRoom::leave_out() {
  ++left_out;
  return media_note("left out, for the page's size");
}

std::string MediaRoom::embed(const std::string& file, const std::string& description) {
  const bool is_audio = file.starts_with("RIFF");
  const bool is_png = file.starts_with("\x89PNG");
  if (!is_audio && !is_png && !file.starts_with("\xff\xd8"))
    return media_note(description + " is damaged");
  const char* picture_type = is_png ? "image/png" : "image/jpeg";
  const std::string uri = data_uri(is_audio ? "audio/wav" : picture_type, file);
  if (std::ssize(uri) > bytes) return leave_out();
  bytes -= std::ssize(uri);
  if (!is_audio) return fmt::format(R"(<img alt="{}" src="{}">)", escape_html(description), uri);
  return fmt::format(R"(<audio controls preload="metadata" aria-label="{}" src="{}"></audio>)",
                     escape_html(description), uri);
}

std::map<std::string, std::string> samples_html(const ComparedRun& run, MediaRoom& room) {
  std::map<std::string, std::map<int64_t, std::vector<fs::path>>> tables;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(run.folder / "samples", absent)) {
    auto files = sample_files(entry.path());
    // Later ones are left from a job whose steps a resume has taken back.
    files.erase(files.upper_bound(run.summary.at("step").get<int64_t>()), files.end());
    if (!files.empty()) tables[entry.path().filename()] = std::move(files);
  }
  const std::optional<int64_t> best = step_of_summary_line(run, "best_validation");
  std::map<std::string, std::string> pages;
  for (const auto& [name, files] : tables) {
    const auto& [step, last] = *files.rbegin();
    const char* which = step == best ? "last and best" : "last";
    pages[name] =
        sample_figure(last, fmt::format("step {}, the {}", format_count(step), which), room);
  }
  for (const auto& [name, files] : tables) {
    if (!best || !files.contains(*best) || *best == files.rbegin()->first) continue;
    pages[name] +=
        sample_figure(files.at(*best), fmt::format("step {}, the best", format_count(*best)), room);
  }
  return pages;
}

std::map<std::string, std::string> worst_items_html(const ComparedRun& run, MediaRoom& room) {
  for (const std::string which : {"best", "last"}) {
    const std::optional<int64_t> step = step_of_summary_line(run, (which + "_validation").c_str());
    const fs::path file = worst_items_file(run.folder, step.value_or(0));
    if (!step || !fs::exists(file)) continue;
    const std::string text = read_file(file);
    try {
      if (!json_nests_too_deeply(text))
        return rankings_html(run, WorstJson::parse(text), which, room);
    } catch (const WorstJson::exception& error) {
      log::warning("{} is damaged, and is left out: {}", file.string(), error.what());
    }
  }
  return {};
}

}  // namespace lockstep
