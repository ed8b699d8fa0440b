#include "tools/export_metadata.h"

#include <set>
#include <vector>

#include "config/options.h"
#include "core/log.h"
#include "engine/statistics.h"
#include "recipe/overrides.h"
#include "recipe/record.h"
#include "signal/mel.h"

namespace lockstep {
namespace {

std::string spelled_out(Node table, const std::vector<std::string>& without = {}) {
  for (const std::string& key : without) table.erase(key);
  visit_nodes(table, [](Node& node) {
    node.is_default = false;
    // A resolved recipe's paths are absolute.
    auto* text = node.as<std::string>();
    if (text != nullptr && text->starts_with('/')) *text = fs::path(*text).filename().string();
  });
  return table.text();
}

// A preset's name means nothing outside lockstep.
void spell_out_mel(Node& injector) {
  MelOptions given;
  Options options;
  given.declare(options);
  std::map<std::string, std::vector<std::string>> choices;
  Node own;
  for (const Option& option : describe_options<MelOptions>()) {
    choices[option.key] = option.choices;
    const Node* value = injector.find(option.key);
    if (value != nullptr) own.set(option.key, *value).is_default = false;
  }
  Problems problems;
  options.read(own, Place{problems, ""}, {});
  problems.throw_if_any();

  const MelSettings mel = given.settings();
  const auto set = [&](const char* key, Node::Data value) {
    injector.set(key, Node(std::move(value)));
  };
  set("sampling_rate", mel.sample_rate);
  set("filter_length", mel.stft.fft_size);
  set("hop_length", mel.stft.hop);
  set("win_length", mel.stft.window);
  set("n_mel_channels", mel.bands);
  set("mel_fmin", mel.low_hertz);
  set("mel_fmax", mel.high_hertz);
  set("power", mel.power);
  set("epsilon", mel.epsilon);
  set("mel_scale", std::string(mel.htk_scale ? "htk" : "slaney"));
  set("filter_norm", std::string(mel.area_normalized ? "area" : "peak"));
  set("framing", choices.at("framing").at(static_cast<size_t>(mel.stft.framing)));
  set("pad_mode", std::string(mel.stft.reflect ? "reflect" : "zeros"));
  set("normalize", mel.stft.normalized);
  set("compression", choices.at("compression").at(static_cast<size_t>(mel.compression)));
  set("floor", mel.floor);
}

// `totals` is [3, bins]: counts, sums and sums of squares. They become the option that states them.
void spell_out_statistics(Node& injector, const at::Tensor& totals) {
  const at::Tensor mean = totals[1].div(totals[0]);
  const at::Tensor deviation = totals[2].div(totals[0]).sub(mean.square()).clamp_min(0).sqrt();
  Node::Array rows;
  for (const at::Tensor& row : {mean, deviation}) {
    Node::Array numbers;
    for (int64_t bin = 0; bin < row.size(0); ++bin) numbers.emplace_back(row[bin].item<double>());
    rows.emplace_back(std::move(numbers));
  }
  injector.erase("stats_of");
  injector.set("stats_file", Node(std::move(rows)));
}

std::string text_option(const Node& table, const char* key) {
  const Node* value = table.find(key);
  return value != nullptr && value->as<std::string>() != nullptr ? *value->as<std::string>() : "";
}

std::string feature_table(Node table, const InjectorSpec& spec, const Statistics& statistics) {
  visit_nodes(table, [&](Node& node) {  // An injector may hold others.
    const std::string type = text_option(node, "type");
    if (type.ends_with("mel_spectrogram")) spell_out_mel(node);
    if (!type.starts_with("frequency_bin_") || node.find("stats_file") != nullptr) return;
    const std::string lender = text_option(node, "stats_of");
    const auto totals = statistics.find(lender.empty() ? spec.injector->outputs().front() : lender);
    if (totals != statistics.end()) spell_out_statistics(node, totals->second);
  });
  return spelled_out(std::move(table));
}

// A lone table stands for a list of one.
const Node& listed_table(const Node& table, const char* key, size_t index) {
  const Node& list = *table.find(key);
  return list.as<Node::Array>() != nullptr ? list.as<Node::Array>()->at(index) : list;
}

void add_feature_tables(const Recipe& recipe, const Statistics& statistics,
                        ExportMetadata& metadata) {
  for (size_t p = 0; p < recipe.phases.size(); ++p) {
    const PhaseSpec& phase = recipe.phases[p];
    const Node& phase_table = listed_table(recipe.tree, "phases", p);
    for (size_t i = 0; i < phase.injectors.size(); ++i) {
      const InjectorSpec& spec = phase.injectors[i];
      if (!spec.injector->calls().empty()) continue;
      const std::string text =
          feature_table(listed_table(phase_table, "injectors", i), spec, statistics);
      if (metadata.try_emplace("features." + spec.name, text).first->second != text) {
        metadata["features." + phase.name + "." + spec.name] = text;
      }
    }
  }
}

std::string list_text(const std::vector<std::string>& names) {
  return OptionType<std::vector<std::string>>::show(names)->text();
}

void add_data_tables(const Recipe& recipe, const TableRecords& records, ExportMetadata& metadata) {
  std::set<int64_t> rates;
  for (const auto& [key, options] : recipe.data) {
    Node table = *recipe.tree.find("data")->find(key);
    if (const auto found = records.find(key); found != records.end()) {
      const TableRecord& record = found->second;
      table.set("kind", Node(record.kind));
      if (record.sample_rate > 0) {
        table.set("sample_rate", Node(record.sample_rate));
        rates.insert(record.sample_rate);
      }
      if (record.short_side > 0) table.set("stored_short_side", Node(record.short_side));
      if (record.channels > 1) table.set("stored_channels", Node(record.channels));
      if (!record.classes.empty()) metadata["labels." + key] = list_text(record.classes);
      for (const auto& [field, names] : record.field_classes)
        metadata[fmt::format("classes.{}_{}", key, field)] = list_text(names);
    } else {
      log::warning(
          "the run has no record of data.{}, and {} is gone or has changed, so the export names no "
          "classes of it",
          key, options.stores.front().string());
    }
    metadata["data." + key] =
        spelled_out(std::move(table), {"store", "validation", "split_by", "join_copies", "exclude",
                                       "weights", "balance", "bucket_by_length", "partner",
                                       "augment", "class_names", "code_folder"});
  }
  if (const auto rate = recipe.sample_rate()) rates = {*rate};
  if (rates.size() == 1) metadata["sample_rate"] = std::to_string(*rates.begin());
}

}  // namespace

ExportMetadata export_metadata(const Checkpoint& checkpoint, const Recipe& recipe,
                               const std::string& network, bool ema) {
  ExportMetadata metadata = {
      {"format", "pt"},
      {"lockstep_export", std::to_string(kExportVersion)},
      {"name", network},
      {"network", spelled_out(*recipe.tree.find("networks")->find(network),
                              {"weights", "freeze", "ema", "file", "copied_from", "code_folder"})},
      {"step", std::to_string(checkpoint.progress.step)},
      {"weights", ema ? "ema" : "raw"}};
  add_data_tables(recipe, recorded_tables(checkpoint), metadata);
  add_feature_tables(recipe, read_statistics(checkpoint), metadata);
  return metadata;
}

}  // namespace lockstep
