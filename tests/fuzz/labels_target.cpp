// An input is a file given to --labels, and to --files, for a fixed listing.
#include <algorithm>

#include "core/utf8.h"
#include "fuzz/target.h"
#include "media/array.h"
#include "store/pack/source.h"
#include "store/table/table.h"

namespace lockstep::fuzz {
namespace {

const std::vector<std::string_view>& listed_names() {
  static const std::vector<std::string_view> kNames = {"007.wav", "a.wav", "cat/b.wav", "dog/b.wav",
                                                       "é.wav"};
  return kNames;
}

bool check_label_file(const fs::path& file, const std::string& key) {
  Source source;
  for (const std::string_view name : listed_names()) {
    SourceFile& listed = source.files.emplace_back();
    listed.name = name;
    listed.first_entry = source.entries++;
  }
  const PackOptions options{.labels = file, .label_key = key, .limits = kSmallLimits};
  if (!accepts([&] { attach_labels(options, source); })) return false;
  require(source.labels.size() == source.files.size(), "each item has a label or a gap");
  for (const int64_t label : source.labels) {
    require(label >= kNoLabel, "labels count from 0");
    require(source.label_names.empty() || label < std::ssize(source.label_names),
            "a label has a name");
  }
  require(std::ranges::all_of(source.label_names, is_utf8), "a manifest can hold the names");
  return true;
}

bool check_name_list(const fs::path& file) {
  static const NameIndex kIndex(listed_names(), MediaKind::kAudio);
  std::vector<int64_t> items;
  if (!accepts([&] { items = read_name_list(file, kIndex); })) return false;
  int64_t before = -1;
  for (const int64_t item : items) {
    require(before < item && item < std::ssize(listed_names()), "items are listed once, in order");
    before = item;
  }
  return true;
}

bool run_labels(std::string_view input) {
  if (sniff_format(input) == Format::kHdf5) return false;  // That parser is HDF5's.
  const fs::path file = scratch_file("labels", input);
  if (std::string text; accepts([&] { text = read_text_file(file); })) {
    require(is_utf8(text) && text.find('\r') == std::string::npos,
            "text is UTF-8 with plain line ends");
  }
  const bool is_table = check_label_file(file, "") || check_label_file(file, "2");
  return check_name_list(file) || is_table;
}

std::vector<std::string> label_seeds() {
  std::string utf16 = "\xff\xfe";
  for (const char c : std::string_view("a\tyes\r\n7\tno\r\n")) utf16 += {c, '\0'};
  return {"file,size,label\na.wav,1,\"x, \"\"y\"\"\"\ncat/b,2,dog\n",
          "\xef\xbb\xbfTitle\n=\"007\";3,0\r\nC:\\data\\dog\\b.wav;+1\r\na;NA\r\n",
          "é.wav|\"quoted\na|#N/A\n",
          ",id,label\n0,7,1 000\n",
          "a  1\n7  2\n",
          "# kept\na.wav\ncat/b.wav\n",
          utf16,
          encode_npy({ElementType::kInt8, {5}, little(1, {0, 1, 2, 3, 4})})};
}

}  // namespace

Target labels_target() {
  return {"labels", run_labels, label_seeds, {"a.wav",    "b.wav",    "cat/",     "dog\\",
                                              "007",      "é",        "label",    "class",
                                              "\"\"",     "=\"",      "\r\n",     "\xef\xbb\xbf",
                                              "\xfe\xff", "\xd8\x3d", "\xc2\xa0", "#N/A",
                                              "nan",      "1e99",     ",000",     "-1"}};
}

}  // namespace lockstep::fuzz
