#include "store/store.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/utf8.h"
#include "store/store_index.h"

namespace lockstep {

struct Store::Reader {
  Reader(const Part& part, bool mapped)
      : files(part.folder, part.manifest.shards, mapped),
        index(part.folder, part.manifest, files) {}

  ShardFiles files;
  StoreIndex index;
  std::vector<int64_t> labels;  ///< The joint label for each of the part's own, or empty.
};

Store::Part read_edition(const fs::path& folder,
                         const std::optional<std::vector<std::string>>& editions) {
  Store::Part part{folder, read_manifest(folder)};
  Manifest& manifest = part.manifest;
  const auto edition = std::ranges::find_if(manifest.editions, [&](const Manifest::Edition& one) {
    return editions && (editions->empty() || std::ranges::count(*editions, one.identity) > 0);
  });
  if (edition == manifest.editions.end()) return part;
  for (const Manifest::Shard& shard : std::span(manifest.shards).subspan(edition->shards))
    part.appended += shard.items;
  manifest.items -= part.appended;
  manifest.identity = edition->identity;
  manifest.shards.resize(edition->shards);
  manifest.settings.label_names.resize(edition->classes);
  manifest.editions.erase(edition, manifest.editions.end());
  return part;
}

StoreSettings joint_settings(std::span<const Store::Part> parts) {
  StoreSettings joint = parts.front().manifest.settings;
  std::set<std::string> names;
  bool differ = false;
  for (const Store::Part& part : parts) {
    const StoreSettings& own = part.manifest.settings;
    if (describe_kind(own) != describe_kind(joint)) {
      fail_input("{} is {}, but {} is {}; pack them alike", part.folder.string(),
                 describe_kind(own), parts.front().folder.string(), describe_kind(joint));
    }
    differ = differ || own.label_names != joint.label_names;
    for (const std::string& name : own.label_names) names.insert(to_nfc(name));
  }
  if (differ) joint.label_names.assign(names.begin(), names.end());
  return joint;
}

Store::Store(const std::vector<fs::path>& folders, const StoreOptions& options) {
  for (const fs::path& folder : folders) parts_.push_back(read_edition(folder, options.editions));
  settings_ = joint_settings(parts_);
  for (size_t part = 0; part < parts_.size(); ++part) {
    parts_[part].first = size_;
    readers_.push_back(std::make_unique<Reader>(parts_[part], options.mapped));
    const std::vector<Manifest::Shard>& listed = parts_[part].manifest.shards;
    for (size_t number = 0; number < listed.size(); ++number) {
      if (listed[number].items > 0) shards_.push_back({size_, listed[number].items, part, number});
      size_ += listed[number].items;
    }
  }
  join_labels();
}

Store::~Store() = default;

void Store::join_labels() {
  std::vector<bool> labelled(parts_.size());
  for (const Shard& shard : shards_) {
    for (const ItemForm& form : readers_[shard.part]->index.facts(shard.number).extremes)
      labelled[shard.part] = labelled[shard.part] || form.label != kNoLabel;
  }
  const std::vector<std::string>& joint = settings_.label_names;
  for (size_t part = 0; part < parts_.size(); ++part) {
    const std::vector<std::string>& own = parts_[part].manifest.settings.label_names;
    has_labels_ = has_labels_ && labelled[part];
    if (own == joint) continue;
    if (own.empty() && labelled[part]) {
      fail_input(
          "the labels of {} are bare numbers, but another store's have names; pack them "
          "with the same kind of --labels",
          parts_[part].folder.string());
    }
    for (const std::string& name : own)
      readers_[part]->labels.push_back(std::ranges::lower_bound(joint, to_nfc(name)) -
                                       joint.begin());
  }
}

int64_t Store::joint_label(size_t part, int64_t label) const {
  const std::vector<int64_t>& labels = readers_[part]->labels;
  return label == kNoLabel || labels.empty() ? label : labels.at(label);
}

const Store::Shard& Store::shard_of(int64_t item) const {
  if (item < 0 || item >= size_) fail("{} has no item {}", folder().string(), item);
  return *std::prev(std::ranges::upper_bound(shards_, item, {}, &Shard::first));
}

std::string Store::identity() const {
  std::string all;
  for (const Part& part : parts_) all += part.manifest.identity;
  return all;
}

ItemRecord Store::record(int64_t item) const {
  const Shard& shard = shard_of(item);
  ItemRecord record;
  readers_[shard.part]->index.read_records(shard.number, item - shard.first, {&record, 1});
  record.label = joint_label(shard.part, record.label);
  return record;
}

std::vector<ItemRecord> Store::records(std::span<const int64_t> items) const {
  std::vector<ItemRecord> all(items.size());
  for (size_t begin = 0, end = 0; begin < items.size(); begin = end) {
    const Shard& shard = shard_of(items[begin]);
    const auto follows = [&](size_t i) {
      return items[i] == items[i - 1] + 1 && items[i] < shard.first + shard.items;
    };
    for (end = begin + 1; end < items.size() && follows(end);) ++end;
    const std::span run(&all[begin], end - begin);
    readers_[shard.part]->index.read_records(shard.number, items[begin] - shard.first, run);
    for (ItemRecord& record : run) record.label = joint_label(shard.part, record.label);
  }
  return all;
}

std::vector<int64_t> Store::shape(int64_t item) const {
  const ItemRecord found = record(item);
  return {found.shape().begin(), found.shape().end()};
}

std::vector<std::string> Store::texts(int64_t item, const ItemRecord& record) const {
  const Shard& shard = shard_of(item);
  return readers_[shard.part]->index.texts(shard.number, item - shard.first, record);
}

std::vector<std::string> Store::fields(int64_t item) const {
  std::vector<std::string> all = texts(item);
  all.erase(all.begin());
  return all;
}

std::string Store::describe(int64_t item) const {
  return fmt::format("{} in {}", name(item), folder_of(item).string());
}

std::span<const uint8_t> Store::read(int64_t item, std::vector<uint8_t>& buffer) const {
  const ItemRecord found = record(item);
  return read(item, found, 0, found.size, buffer);
}

std::span<const uint8_t> Store::read(int64_t item, const ItemRecord& record, uint64_t offset,
                                     uint64_t size, std::vector<uint8_t>& buffer) const {
  if (offset > record.size || size > record.size - offset)
    fail("{} has no bytes {} to {}", name(item), offset, offset + size);
  const Shard& shard = shard_of(item);
  return readers_[shard.part]->files.read(shard.number, record.offset + offset, size, buffer);
}

int64_t Store::neighbours(int64_t first) const {
  const Shard& shard = shard_of(first);
  return shard.first + shard.items - first;
}

std::span<const uint8_t> Store::read_neighbours(int64_t first, std::span<const ItemRecord> records,
                                                std::vector<uint8_t>& buffer) const {
  const Shard& shard = shard_of(first);
  const uint64_t start = records.front().offset;
  const uint64_t end = records.back().offset + records.back().size;
  return readers_[shard.part]->files.read(shard.number, start, end - start, buffer);
}

void Store::load_into_memory() const {
  for (const auto& reader : readers_) reader->files.load_into_memory();
}

std::vector<ItemForm> Store::extremes(const ItemSet& items) const {
  Extremes all;
  for (const Shard& shard : shards_) {
    const Reader& reader = *readers_[shard.part];
    const auto add = [&](ItemForm& form) {
      form.item += shard.first;
      form.label = joint_label(shard.part, form.label);
      all.add(form);
    };
    std::vector<ItemForm> own = reader.index.facts(shard.number).extremes;
    const auto is_in = [&](const ItemForm& form) {
      return items.contains(shard.first + form.item);
    };
    if (std::ranges::is_sorted(reader.labels) && std::ranges::all_of(own, is_in)) {
      std::ranges::for_each(own, add);
      continue;
    }
    ItemForm form;
    reader.index.for_each_record(shard.number, [&](int64_t item, const ItemRecord& record) {
      if (!items.contains(shard.first + item)) return;
      form.item = item;
      form.encoding = record.encoding;
      form.label = record.label;
      form.shape.assign(record.shape().begin(), record.shape().end());
      add(form);
    });
  }
  return all.forms();
}

bool Store::has_only_numbers(size_t part, size_t column) const {
  return std::ranges::all_of(shards_, [&](const Shard& shard) {
    return shard.part != part || readers_[part]->index.facts(shard.number).are_numbers.at(column);
  });
}

NameList Store::names() const {
  NameList names;
  std::vector<size_t> ends(size_);
  for (int64_t item = 0; item < size_; ++item) {
    const std::string own = name(item);
    names.text.insert(names.text.end(), own.begin(), own.end());
    ends[item] = names.text.size();
  }
  names.views.reserve(size_);
  for (size_t start = 0; const size_t end : ends) {
    names.views.emplace_back(names.text.data() + start, end - start);
    start = end;
  }
  return names;
}

void Store::for_each_record(const ItemSet& items,
                            const std::function<void(int64_t, const ItemRecord&)>& visit) const {
  for (const Shard& shard : shards_) {
    const Reader& reader = *readers_[shard.part];
    reader.index.for_each_record(shard.number, [&](int64_t item, const ItemRecord& own) {
      if (!items.contains(shard.first + item)) return;
      if (reader.labels.empty()) return visit(shard.first + item, own);
      ItemRecord joined = own;
      joined.label = joint_label(shard.part, own.label);
      visit(shard.first + item, joined);
    });
  }
}

void Store::for_each_hashes(
    std::span<const size_t> columns,
    const std::function<void(int64_t, std::span<const uint64_t>)>& visit) const {
  std::vector<uint64_t> hashes;
  for (const Shard& shard : shards_) {
    readers_[shard.part]->index.read_hashes(shard.number, columns[shard.part % columns.size()],
                                            hashes);
    visit(shard.first, hashes);
  }
}

bool Store::has_content_hashes() const {
  return std::ranges::all_of(shards_, [&](const Shard& shard) {
    return readers_[shard.part]->index.has_content_hashes(shard.number);
  });
}

}  // namespace lockstep
