#include "store/pack/tag_lists.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/error.h"
#include "store/table/spelling.h"

namespace lockstep {
namespace {

using Tags = std::vector<std::string_view>;

Tags split_tags(std::string_view label, char separator) {
  Tags tags;
  while (!label.empty()) {
    std::string_view tag = label.substr(0, label.find(separator));
    label.remove_prefix(std::min(tag.size() + 1, label.size()));
    tag.remove_prefix(std::min(tag.find_first_not_of(' '), tag.size()));
    if (!tag.empty()) tags.push_back(tag.substr(0, tag.find_last_not_of(' ') + 1));
  }
  return tags;
}

struct TagUse {
  size_t labels = 0;
  bool stands_alone = false;
  std::set<size_t> positions;

  // The parts of "Paris, France" or "red shirt" recur too, but each keeps its place.
  bool is_free() const { return stands_alone || positions.size() > 1; }
};

// Returns one of the lists, if most labels that hold the separator are such.
const LabelPlaces::value_type* find_tag_list(const LabelPlaces& labels, char separator) {
  std::map<std::string_view, TagUse> uses;
  std::map<std::set<std::string_view>, size_t> orders;
  std::vector<std::pair<const LabelPlaces::value_type*, Tags>> compounds;
  for (const auto& label : labels) {
    Tags tags = split_tags(label.first, separator);
    if (tags.size() > 1 && !readings_as_number(label.first).empty()) continue;
    for (size_t position = 0; position < tags.size(); ++position) {
      TagUse& use = uses[tags[position]];
      ++use.labels;
      use.stands_alone = use.stands_alone || tags.size() == 1;
      use.positions.insert(position);
    }
    if (tags.size() < 2) continue;
    ++orders[{tags.begin(), tags.end()}];
    compounds.emplace_back(&label, std::move(tags));
  }
  const auto recurs = [&](std::string_view tag) { return uses[tag].labels > 1; };
  const auto is_free = [&](std::string_view tag) { return uses[tag].is_free(); };
  const auto stands_alone = [&](std::string_view tag) { return uses[tag].stands_alone; };
  // Names have spaces inside as a rule, and after their commas, so these need more evidence.
  const bool has_few_words = labels.size() > 2 * uses.size();
  const auto is_list = [&](const std::string& text, const Tags& tags) {
    if (separator == ' ' && !has_few_words) {
      return std::ranges::all_of(tags, stands_alone) || orders[{tags.begin(), tags.end()}] > 1;
    }
    const bool is_tight = text.find(std::string{separator, ' '}) == std::string::npos;
    return std::ranges::any_of(tags, is_free) && (is_tight || std::ranges::all_of(tags, recurs));
  };
  const size_t all = compounds.size();
  std::erase_if(compounds, [&](const auto& one) { return !is_list(one.first->first, one.second); });
  return 2 * compounds.size() > all ? compounds[0].first : nullptr;
}

bool is_written_as_list(const LabelPlaces::value_type& label) {
  const std::string& text = label.first;
  return text.starts_with('[') && text.ends_with(']') &&
         (text[1] == '"' || text[1] == '\'' || text.find(',') != std::string::npos);
}

}  // namespace

void refuse_tag_lists(const LabelPlaces& labels) {
  const auto bracketed = std::ranges::find_if(labels, is_written_as_list);
  const LabelPlaces::value_type* list = bracketed == labels.end() ? nullptr : &*bracketed;
  for (const char separator : {',', ';', '|', ' '}) {
    if (list == nullptr) list = find_tag_list(labels, separator);
  }
  if (list == nullptr) return;
  fail_input(
      "{}: the label '{:.200}' looks like a list of tags, but a label is one class. For several "
      "classes an item, keep the column as a field (--metadata) and read it in the recipe with "
      "fields = {{ COLUMN = \"classes\" }}; if each label is the name of one class, give "
      "--verbatim-labels",
      list->second, list->first);
}

}  // namespace lockstep
