#include "store/pack/spool.h"

#include <fmt/ranges.h>

#include <sstream>
#include <unordered_map>

#include "core/checksum.h"
#include "core/utf8.h"

namespace lockstep {
namespace {

// A spooled array starts with a line of its type and shape, such as "f4 28 28".
std::string with_array_header(Array array) {
  array.bytes.insert(0, fmt::format("{} {}\n", npy_code(array.type), fmt::join(array.shape, " ")));
  return std::move(array.bytes);
}

std::string bytes_to_spool(GivenItem& item, const PackOptions& options) {
  if (const auto* reject = std::get_if<Reject>(&item.media)) throw InputError(reject->reason);
  if (const auto* path = std::get_if<fs::path>(&item.media)) {
    if (options.kind != StoreKind::kArray) return read_media(InputFile(*path), options.limits);
    return with_array_header(open_source_array(*path, options.key)->read(options.limits));
  }
  if (auto* array = std::get_if<Array>(&item.media)) {
    const int64_t size = array_bytes(array->type, array->shape);
    check_byte_limit("its numbers take", static_cast<double>(size), options.limits);
    return with_array_header(std::move(*array));
  }
  auto& bytes = std::get<std::string>(item.media);
  check_byte_limit("it has", static_cast<double>(bytes.size()), options.limits);
  return std::move(bytes);
}

void read_spooled_fields(std::istream& input, size_t count, FieldTable& records) {
  records.add_row();
  for (std::string column, text; count > 0; --count) {
    std::getline(std::getline(input, column, '\0'), text, '\0');
    if (records.add_cell(records.add_column(to_nfc(column)), text)) continue;
    fail_input("item {} has the key '{}' twice; keep one", records.rows() - 1, column);
  }
}

void refuse_repeated_names(const Source& source) {
  std::unordered_map<std::string_view, int64_t> entries;
  for (const SourceFile& file : source.files) {
    const auto [first, is_new] = entries.emplace(file.name, file.first_entry);
    if (is_new) continue;
    fail_input("items {} and {} are both named '{}', but each needs a name of its own",
               first->second, file.first_entry, file.name);
  }
}

}  // namespace

Spool::Spool(const PackOptions& options, const fs::path& folder, int64_t part)
    : options_(options), file_(folder / std::to_string(part)) {}

void Spool::add(GivenItem item) {
  std::string bytes;
  std::string problem;
  try {
    bytes = bytes_to_spool(item, options_);
  } catch (const InputError& error) {
    problem = error.what();
  }
  file_.write(bytes);
  const auto* path = std::get_if<fs::path>(&item.media);
  fmt::format_to(std::back_inserter(listing_), "{} {} {:d} {} ", bytes.size(),
                 checksum(bytes.data(), bytes.size()), item.label.has_value(), item.fields.size());
  // Each text may hold any byte but NUL, which therefore ends it.
  for (const std::string& text :
       {item.name, item.label.value_or(""), path != nullptr ? path->string() : "", problem}) {
    listing_.append(text.c_str()).push_back('\0');
  }
  for (const auto& [column, text] : item.fields) {
    listing_.append(column.c_str()).push_back('\0');
    listing_.append(text.c_str()).push_back('\0');
  }
}

Source spooled_source(const PackOptions& options, const fs::path& folder,
                      std::vector<std::string> listings) {
  Source source{.folder = folder};
  std::vector<std::string> labels;
  bool has_labels = false;
  for (int64_t part = 0; part < std::ssize(listings); ++part) {
    std::istringstream input(std::move(listings[part]));
    SourceFile file;
    SpoolPlace place{.part = part};
    size_t fields = 0;
    for (bool has_label = false; input >> file.size >> place.checksum >> has_label >> fields;) {
      input.ignore();
      for (std::string* text : {&file.name, &labels.emplace_back(), &place.path, &file.problem}) {
        std::getline(input, *text, '\0');
      }
      read_spooled_fields(input, fields, source.records);
      has_labels = has_labels || has_label;
      file.first_entry = source.entries++;
      source.files.push_back(file);
      source.spooled.push_back(place);
      place.offset += file.size;
    }
  }
  if (source.entries == 0) {
    fail_input("no items: {} is empty, or is an iterator that has been used up",
               options.source.string());
  }
  refuse_repeated_names(source);
  source.fields = source.records.columns();
  if (has_labels) {
    attach_label_texts(options, std::move(labels), source);
  } else if (options.verbatim_labels || !options.missing_labels.empty() ||
             !options.empty_label.empty()) {
    fail_input("an option for labels is given, but no item of {} has one", options.source.string());
  }
  return source;
}

std::string read_spooled(const Source& source, int64_t entry) {
  const SpoolPlace& place = source.spooled[entry];
  const InputFile file(source.folder / std::to_string(place.part));
  std::string bytes(source.files[entry].size, '\0');
  file.read(place.offset, bytes.data(), bytes.size());
  if (checksum(bytes.data(), bytes.size()) == place.checksum) return bytes;
  fail("{} has changed since it was written; is another job packing the same store?",
       file.path().string());
}

Array spooled_array(std::string bytes) {
  const size_t end = bytes.find('\n');
  std::istringstream header(bytes.substr(0, end));
  std::string code;
  header >> code;
  Array array{.type = *element_type_coded(code), .bytes = std::move(bytes.erase(0, end + 1))};
  for (int64_t size = 0; header >> size;) array.shape.push_back(size);
  return array;
}

}  // namespace lockstep
