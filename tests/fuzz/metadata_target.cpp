// An input is a file given to --metadata, for a fixed listing.
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "core/json.h"

#include "core/utf8.h"
#include "fuzz/target.h"
#include "store/pack/described_files.h"
#include "store/table/json_object.h"

namespace lockstep::fuzz {
namespace {

bool check_described(const fs::path& file, const std::vector<std::string>& columns = {}) {
  static const Listing kListing{
      {{"007.wav"}, {"1-2-3.flac"}, {"a.wav"}, {"cat/b.wav"}, {"dog/b.wav"}, {"e\u0301.wav"}}};
  static const std::vector<int64_t> kPlaces = {1, 2, 3, 4, 5, 6};
  Source source{.folder = scratch_folder() / "source"};
  const PackOptions options{.metadata = file, .columns = columns};
  if (!accepts([&] { describe_files(options, kListing, kPlaces, source); })) return false;
  int64_t entries = 0;
  for (const SourceFile& described : source.files) {
    std::set<std::string> names;
    for (int64_t row = 0; row < described.entries(); ++row) {
      require(names.insert(source.name_of(described, row)).second, "segments have distinct names");
      const auto texts = source.records.texts(entries++, source.records.columns());
      require(std::ranges::all_of(texts, is_utf8), "fields are UTF-8");
    }
    require(!described.name.empty() && !described.name.starts_with('/') &&
                !described.name.starts_with("../"),
            "a name stays below a folder");
  }
  require(entries > 0 && entries == source.records.rows(), "each entry has a record");
  require(std::ranges::adjacent_find(source.files, std::greater_equal(), &SourceFile::name) ==
              source.files.end(),
          "files are there once, in order of name");
  require(std::ranges::all_of(source.records.columns(), is_utf8), "a manifest can hold the titles");
  return true;
}

bool run_metadata(std::string_view input) {
  const fs::path file = scratch_file("table.csv", input);
  const bool has_header = check_described(file);
  return check_described(file, {"name", "text"}) || has_header;
}

// The library reads the first line too, and must find the same.
void compare_with_library(std::string_view line) {
  if (json_nests_too_deeply(line) || !line.starts_with('{') || line.find('\0') < line.size())
    return;
  const auto object = nlohmann::json::parse(line, nullptr, false);
  if (!object.is_object()) return;
  JsonMembers members;
  require(accepts([&] { members = take_json_object(line); }) && line.empty(), "JSON is accepted");
  const std::map<std::string, std::string> last(members.rbegin(), members.rend());
  require(last.size() == object.size(), "every key is found");
  for (const auto& [key, text] : last) {
    const nlohmann::json& value = object.at(key);
    require(value.is_null()     ? text.empty()
            : value.is_string() ? value.get<std::string>() == text
                                : value == nlohmann::json::parse(text),
            "a value is kept");
  }
}

bool run_json_lines(std::string_view input) {
  compare_with_library(input.substr(0, input.find('\n')));
  return check_described(scratch_file("table.jsonl", input));
}

bool run_transcripts(std::string_view input) {
  return check_described(scratch_file("1-2.trans.txt", input));
}

std::vector<std::string> metadata_seeds() {
  return {
      "file_name,mask_file_name,text\na.wav,cat/b.wav,\"x, \"\"y\"\"\nz\"\n",
      "\xef\xbb\xbfTitle\n;path;offset;duration\r\n0;C:\\data\\dog\\b.wav;1.5;2\r\n1;dog/b;0;\r\n",
      "client\tpath\tsentence\nc\ta.wav\t\"Hi\nd\t\u00e9.wav\tthere\"\n", "a|\"quoted\n7|plain\n",
      "a  two words\ngone  one\n"};
}

std::vector<std::string> json_lines_seeds() {
  return {R"({"audio_filepath": "/x/a.wav", "offset": 1e-1, "duration": 2.50, "text": "\u00e9\n"})"
          "\n"
          R"({"audio_filepath": "a.wav", "score": NaN}{"audio_filepath": "7"})",
          R"([{"file_name": "cat/b.wav", "tags": ["a]", {"b": null}], "good": true},)"
          "\n"
          R"({"file_name": "../gone.wav", "tags": null}])"};
}

std::vector<std::string> transcript_seeds() {
  return {"1-2-3 SOME WORDS\n1-2-4 MORE\n", "a\n\n7 \"A\"\r\n"};
}

}  // namespace

Target metadata_target() {
  return {"metadata",
          run_metadata,
          metadata_seeds,
          {"a.wav", "cat/", "../", "file_name", "_file_name", "offset", "duration", "path",
           "sentence", "\"\"", "\r\n", "sep=", "\xfe\xff", "1e99"}};
}

Target json_lines_target() {
  return {"json_lines",
          run_json_lines,
          json_lines_seeds,
          {"\"a.wav\"", "\"offset\":", "\\ud83d", "\\u0000", "null", "NaN", "1e999", "[[",
           "{\"\":", "\\\""}};
}

Target transcripts_target() {
  return {"transcripts", run_transcripts, transcript_seeds, {"1-2-3", "\xff", "\n", "b ", "--"}};
}

}  // namespace lockstep::fuzz
