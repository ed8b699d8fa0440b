#include "loader/fields.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "core/json.h"
#include "core/text.h"
#include "core/utf8.h"
#include "store/table/spelling.h"

namespace lockstep {
namespace {

std::string_view without_margins(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

bool is_bracketed(std::string_view text) {
  return text.starts_with('[') && text.ends_with(']');
}

// Reads a list as JSON writes it or, in single quotes, as pandas does.
std::optional<std::vector<std::string>> parse_class_list(std::string_view text) {
  if (json_nests_too_deeply(text)) return std::nullopt;
  std::vector<std::string> names;
  if (const auto json = nlohmann::json::parse(text, nullptr, false); json.is_array()) {
    for (const nlohmann::json& name : json) {
      if (!name.is_string() && !name.is_number_integer()) return std::nullopt;
      names.push_back(name.is_string() ? name.get<std::string>() : name.dump());
    }
    return names;
  }
  try {
    const Node document = parse_toml(fmt::format("list = {}", text));
    const auto* list = document.find("list")->as<Node::Array>();
    if (list == nullptr) return std::nullopt;
    for (const Node& name : *list) {
      if (name.as<std::string>() == nullptr) return std::nullopt;
      names.push_back(*name.as<std::string>());
    }
  } catch (const InputError&) {
    return std::nullopt;
  }
  return names;
}

}  // namespace

void StoreColumn::for_each_hash(const std::function<void(int64_t, uint64_t)>& visit) const {
  std::vector<size_t> columns = places;
  for (size_t& column : columns) column += kFirstFieldHash;
  store->for_each_hashes(columns, [&](int64_t item, std::span<const uint64_t> hashes) {
    for (const uint64_t hash : hashes) visit(item++, hash);
  });
}

StoreColumn find_column(const Store& store, const DataOptions& options, const std::string& name,
                        const std::string& option) {
  const auto field = options.fields.find(name);
  const bool is_renamed = field != options.fields.end() && !field->second.column.empty();
  const std::vector<std::string> titles = is_renamed ? field->second.column : std::vector{name};
  StoreColumn column{&store};
  for (const Store::Part& part : store.parts()) {
    const std::vector<std::string>& own = part.manifest.settings.fields;
    const auto title = std::ranges::find_first_of(titles, own);
    if (title == titles.end()) {
      fail_option(option, "{} has no column '{}'; {}", part.folder.string(), titles.front(),
                  own.empty() ? "pack it with --metadata" : suggest(titles.front(), own));
    }
    column.places.push_back(std::ranges::find(own, *title) - own.begin());
  }
  return column;
}

FieldReader::FieldReader(const Store& store, const ItemSet& items, const DataOptions& options,
                         std::string name)
    : name_(std::move(name)),
      option_(&options.fields.at(name_)),
      column_(find_column(store, options, name_, "fields." + name_)) {
  const bool is_number = option_->type() == FieldOption::Type::kNumber;
  bool is_sound = !option_->has_classes();
  for (size_t part = 0; is_number && part < column_.places.size(); ++part)
    is_sound = is_sound && store.has_only_numbers(part, column_.places[part]);
  if (is_sound) return;
  // Each different text is read once, as far as this many are remembered.
  constexpr size_t kMostRemembered = 500'000;
  std::unordered_set<uint64_t> seen;
  column_.for_each_hash([&](int64_t item, uint64_t hash) {
    if (seen.size() == kMostRemembered) seen.clear();
    if (!items.contains(item) || !seen.insert(hash).second) return;
    if (is_number) return static_cast<void>(number_of(item));
    const std::vector<std::string> classes = classes_of(item);
    if (classes.empty()) unclassed_ = item;
    for (const std::string& one : classes) found_.try_emplace(one, item);
  });
}

void FieldReader::fail_at(int64_t item, std::string_view problem) const {
  fail_option("fields." + name_, "{} has '{:.200}', {}", column_.store->describe(item),
              printable(column_.text(item)), problem);
}

std::vector<std::string> FieldReader::classes_of(int64_t item) const {
  const std::string whole = column_.text(item);
  const std::string_view text = without_margins(whole);
  if (!is_utf8(text)) fail_at(item, "which is not UTF-8");
  auto names = is_bracketed(text) ? parse_class_list(text) : std::nullopt;
  const std::string& separator = option_->separator;
  if (option_->type() == FieldOption::Type::kClass) {
    if (names) fail_at(item, "which is a list; read it as \"classes\"");
  } else if (!names && is_bracketed(text)) {
    fail_at(item, "which is no JSON list of names or whole numbers");
  } else if (!names && separator.empty() && text.find_first_of(",;| \t") != std::string::npos) {
    fail_at(item,
            R"(which may be one class or several; say { type = "classes", separator = "," })");
  }
  std::vector<std::string> classes;
  const auto add = [&](std::string_view name) {
    if (name = without_margins(name); !name.empty()) classes.push_back(to_nfc(name));
  };
  if (names) std::ranges::for_each(*names, add);
  for (size_t start = 0; !names && start <= text.size();) {
    const size_t end =
        separator.empty() ? text.size() : std::min(text.find(separator, start), text.size());
    add(text.substr(start, end - start));
    start = end + std::max<size_t>(separator.size(), 1);
  }
  return classes;
}

double FieldReader::number_of(int64_t item) const {
  const std::string whole = column_.text(item);
  const std::string_view text = without_margins(whole);
  if (const auto plain = plain_number(text)) return *plain;
  const std::vector<double> readings = readings_as_number(text);
  if (readings.size() > 1)
    fail_at(item, fmt::format("which may mean {} or {}", readings.front(), readings.back()));
  if (readings.empty() || std::abs(readings.front()) > std::numeric_limits<float>::max())
    fail_at(item, "which is no finite number; correct it, or list the item in `exclude`");
  return readings.front();
}

void FieldReader::number_classes(const std::vector<std::string>& names) {
  for (const std::string& name : names) numbers_.emplace(to_nfc(name), std::ssize(numbers_));
  for (const auto& [name, item] : found_) {
    if (!numbers_.contains(name))
      fail_at(item,
              fmt::format("but the run's {} classes lack '{}'", names.size(), printable(name)));
  }
}

int64_t FieldReader::class_of(int64_t item) const {
  const std::vector<std::string> classes = classes_of(item);
  return classes.empty() ? kNoLabel : numbers_.at(classes.front());
}

std::map<int64_t, int64_t> FieldReader::extreme_classes() const {
  std::map<int64_t, int64_t> extremes;
  if (option_->type() != FieldOption::Type::kClass) return extremes;
  if (unclassed_ >= 0) extremes[kNoLabel] = unclassed_;
  for (const auto& [name, item] : found_) {
    extremes[numbers_.at(name)] = item;
    if (extremes.size() > 4) extremes.erase(std::next(extremes.begin(), 2));
  }
  return extremes;
}

void FieldReader::add_to(MicroBatch& batch, const std::string& key, std::span<const int64_t> items,
                         bool pin) const {
  const auto count = std::ssize(items);
  const auto as = [&](at::ScalarType type) { return at::TensorOptions(type).pinned_memory(pin); };
  at::Tensor values;
  switch (option_->type()) {
    case FieldOption::Type::kText:
      for (const int64_t item : items) batch.texts[key].push_back(column_.text(item));
      return;
    case FieldOption::Type::kClass:
      values = at::empty({count}, as(at::kLong));
      for (int64_t i = 0; i < count; ++i)
        values.mutable_data_ptr<int64_t>()[i] = class_of(items[i]);
      break;
    case FieldOption::Type::kClasses:
      values = at::zeros({count, std::ssize(numbers_)}, as(at::kFloat));
      for (int64_t i = 0; i < count; ++i) {
        float* row = values.mutable_data_ptr<float>() + (i * values.size(1));
        for (const std::string& name : classes_of(items[i])) row[numbers_.at(name)] = 1;
      }
      break;
    case FieldOption::Type::kNumber:
      values = at::empty({count}, as(at::kFloat));
      for (int64_t i = 0; i < count; ++i)
        values.mutable_data_ptr<float>()[i] = static_cast<float>(number_of(items[i]));
      break;
  }
  batch.tensors.push_back({key, std::move(values)});
}

std::vector<std::string> list_classes(std::span<const FieldReader* const> readers) {
  const std::string option = "fields." + readers.front()->name();
  std::set<std::string> names;
  for (const FieldReader* reader : readers) {
    for (const auto& [name, item] : reader->found()) names.insert(name);
  }
  if (names.empty()) fail_option(option, "no item has a class there");
  std::unordered_map<std::string, std::string_view> spellings;
  for (const std::string& name : names) {
    // A table with gaps comes from pandas with "3.0" where another has "3".
    const auto number = plain_number(name);
    const std::string key =
        number && name.size() < 16 && name.find_first_of("eE") == std::string::npos
            ? fmt::format("{}", *number)
            : spelling_key(name);
    const auto [other, is_new] = spellings.try_emplace(key, name);
    if (is_new || key.empty()) continue;
    fail_option(
        option,
        "'{}' and '{}' may be one class or two; spell them alike, or list all classes in `names`",
        printable(other->second), printable(name));
  }
  return {names.begin(), names.end()};
}

}  // namespace lockstep
