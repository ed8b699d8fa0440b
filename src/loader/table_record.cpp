#include "loader/table_record.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/json.h"
#include "store/table/spelling.h"

namespace lockstep {

ClassLists class_lists(const TableRecords& records) {
  ClassLists lists;
  for (const auto& [key, record] : records) {
    if (!record.classes.empty()) lists[key + "_label"] = record.classes;
    for (const auto& [field, names] : record.field_classes)
      lists[fmt::format("{}_{}", key, field)] = names;
  }
  return lists;
}

bool are_renumbered(const std::vector<std::string>& names) {
  if (!std::ranges::all_of(names, is_all_digits)) return false;
  for (int64_t number = 0; number < std::ssize(names); ++number) {
    if (as_whole_number(names[number]) != number) return true;
  }
  return false;
}

void to_json(nlohmann::json& json, const TableRecord& record) {
  json = {{"kind", record.kind},
          {"classes", record.classes},
          {"sample_rate", record.sample_rate},
          {"short_side", record.short_side},
          {"validation", record.validation},
          {"field_classes", record.field_classes},
          {"channels", record.channels},
          {"editions", record.editions},
          {"joins_copies", record.joins_copies}};
}

void from_json(const nlohmann::json& json, TableRecord& record) {
  record = {json.at("kind").get<std::string>(), json.at("classes").get<std::vector<std::string>>(),
            json_count(json.at("sample_rate")), json_count(json.at("short_side")),
            json.at("validation").get<std::string>()};
  if (!json.contains("editions")) return;  // The run began on stores of format 1.
  json.at("field_classes").get_to(record.field_classes);
  record.channels = json_count(json.at("channels"));
  json.at("editions").get_to(record.editions);
  json.at("joins_copies").get_to(record.joins_copies);
}

}  // namespace lockstep
