#include "store/table/metadata.h"

#include <rapidcheck.h>

#include "media/array.h"
#include "store/pack/tag_lists.h"
#include "store/packed_stores.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;

class Metadata : public testing::PackTest {
 protected:
  Manifest pack_with(std::string_view table, PackOptions options = {}) const {
    options.metadata = put("table.txt", table);
    options.overwrite = true;
    return pack(std::move(options));
  }
  // The texts of one column of a table that names a.wav and b.wav.
  std::vector<std::string> texts(std::string_view table,
                                 const std::vector<std::string>& titles = {},
                                 std::string_view title = "text") const {
    const FieldTable records =
        read_metadata(put("table.txt", table), titles, NameIndex({"a.wav", "b.wav"})).records;
    std::vector<std::string> found;
    for (int64_t row = 0; row < records.rows(); ++row) {
      found.emplace_back(records.cell(row, records.find_column(title).value()));
    }
    return found;
  }
};

TEST_F(Metadata, HoweverItWasSavedATableReadsTheSame) {
  for (const std::string_view table : {
           "file,text\na.wav,\"x, y\"\nb.wav,007",
           "sep=;\r\nClips;\r\n\r\nfile;text\r\na; x, y\r\n;\r\nfile;text\r\nb;007\r\n",
           ",text,file\n0,\"x, y\",C:\\d\\a.wav\n# note\n1,=\"007\",./b.wav\n",
           "file\ttext\na\tx, y\nb\t007\n",
           "file\ttext\na\t\"x, y\"\nb\t007\n",
           "\"file\"|\"text\"\n\"a\"|\"x, y\"\n\"b\"|\"007\"\n",
           "file text\na x, y\nb 007\n",
           "{\"file\": \"a\", \"text\": \"x,\\u0020y\"}\r\n\r\n{\"text\":\"007\",\"file\":\"b\"}",
           "[\n {\n  \"text\": \"x, y\"\n },\n {\"text\": \"007\"}\n]\n",
           "path;text\n/far/c.wav;x, y\n/far/d.wav;007\n",
       }) {
    EXPECT_THAT(texts(table), ElementsAre("x, y", "007")) << table;
  }
}

TEST_F(Metadata, QuotesAmongTabsAndBarsAreTextUnlessAWriterPutThemThere) {
  const std::vector<std::string> titles = {"name", "text"};
  EXPECT_THAT(texts("a|\"Whole.\"\nb|Say \"hi\"\n", titles),
              ElementsAre("\"Whole.\"", "Say \"hi\""));
  EXPECT_THAT(texts("a|\"Opens\nb|closes\"\n", titles), ElementsAre("\"Opens", "closes\""));
  EXPECT_THAT(texts("a\t\"Whole.\"\nb\tx\n", titles), ElementsAre("\"Whole.\"", "x"));
  EXPECT_THAT(texts("a\t\"Say \"\"hi\"\"\"\nb\tx\n", titles), ElementsAre("Say \"hi\"", "x"));
  EXPECT_THAT(texts("path\tsentence\na.wav\t\"A \"\"b\"\"\"\n", {}, "sentence"),
              ElementsAre("\"A \"\"b\"\"\""));
  EXPECT_THAT(texts("gone|x\nb|y\n", titles), ElementsAre("x", "y"));
  EXPECT_THAT(texts("name|text\nb|y\n", titles), ElementsAre("y"));
}

TEST_F(Metadata, AnyCellSurvivesQuoting) {
  const auto letters =
      rc::gen::container<std::string>(rc::gen::elementOf(std::string("x ,;\t|\"\n")));
  EXPECT_TRUE(rc::check([&] {
    const std::string cell = *letters;
    std::string quoted;
    for (const char c : cell) quoted += c == '"' ? "\"\"" : std::string(1, c);
    RC_ASSERT(texts("file,text\na.wav,\"" + quoted + "\"\n") == std::vector{cell});
  }));
}

TEST_F(Metadata, JsonIsKeptAsItIsWritten) {
  EXPECT_THAT(texts(R"({"text": 1.10} {"text": ["a]",  {"b": 1e2}]} {"text": null} {"other": 1}
                       {"text": true} {"text": NaN} {"text": "\"\ud83d\ude00\n"})"),
              ElementsAre("1.10", R"(["a]",  {"b": 1e2}])", "", "", "true", "NaN", "\"😀\n"));
}

TEST_F(Metadata, WhatCannotBeReadIsNamedWithItsLine) {
  EXPECT_INPUT_ERROR(texts("a.wav,x\nb.wav,y\n"), ":1: the table has no header");
  EXPECT_INPUT_ERROR(texts("file,text\na.wav,x\nb.wav,y, z\n"), ":3: this row has 3 cells");
  EXPECT_INPUT_ERROR(texts("a|x|y\n", {"name", "text"}), "--columns names 2");
  EXPECT_INPUT_ERROR(texts("a|x\n", {"name", "raw", "text"}), "its rows have 2");
  EXPECT_INPUT_ERROR(texts("file,text\na.wav,\"x\nb.wav,y\"\n"), ":2: a quote opens here");
  EXPECT_INPUT_ERROR(texts("file,text,text\na.wav,x,y\n"), "two columns are titled 'text'");
  EXPECT_INPUT_ERROR(texts("{\"a\": 1}\n\n{\"a\": 1, \"a\": 2}"), ":3: the key 'a' is there twice");
  EXPECT_INPUT_ERROR(texts("{\"a\": 1}\n{\"a\": [1, "), ":2: it is not JSON");
  EXPECT_INPUT_ERROR(texts("{'a': 1}"), "double quotes");
  EXPECT_INPUT_ERROR(texts("file,text\n"), "has no rows");
  EXPECT_INPUT_ERROR(texts("\n"), "is empty");
  EXPECT_INPUT_ERROR(texts("PAR1\x15\x04"), "Parquet");
  std::string keys;
  for (size_t i = 0; i <= kMaxFields; ++i) keys += fmt::format("{{\"k{}\": 1}}\n", i);
  EXPECT_INPUT_ERROR(texts(keys), ":1001: a store has at most 1,000 fields");
  const std::string deep = std::string(100'000, '[') + std::string(100'000, ']');
  EXPECT_THAT(texts("{\"text\": " + deep + "}"), ElementsAre(deep));
}

TEST_F(Metadata, ItsRowsChooseTheItemsInAnyOrder) {
  put_clips({"source/clips/a.wav", "source/clips/e\u0301.wav", "source/clips/c.wav"});
  const Manifest made =
      pack_with("id\tpath\tsentence\n1\t\u00e9.wav\tx\n2\ta.wav\ty\n3\tgone.wav\tz\n");
  EXPECT_EQ(column("sentence"), (Texts{{"clips/a.wav", "y"}, {"clips/e\u0301.wav", "x"}}));
  ASSERT_EQ(made.rejected.size(), 1U);
  EXPECT_EQ(made.rejected[0].name, "gone.wav");
  EXPECT_EQ(made.tallies.at("files not in the table"), 1);
  EXPECT_EQ(pack_with("id,path,sentence\n2,a.wav,y\n1,\u00e9.wav,x\n2,a.wav,y\n").identity,
            made.identity);

  EXPECT_INPUT_ERROR(pack_with("path,text\na,x\na.wav,y\n"), ":3: clips/a.wav has another row");
  EXPECT_INPUT_ERROR(pack_with("noisy,clean\na,c\n"), "noisy and clean both name files");
  EXPECT_INPUT_ERROR(pack_with("path,text\nq.wav,x\n"), "no column names a file");
  put("table.txt", "id,path,sentence\n2,a.wav,w\n1,\u00e9.wav,x\n");
  EXPECT_INPUT_ERROR(pack({.metadata = path("table.txt")}), "clips/a.wav has changed");
}

TEST_F(Metadata, LabelsStandBesideIt) {
  put_clips({"source/a.wav", "source/b.wav"});
  const std::string rows = R"({"file": "a", "kind": "dog"} {"file": "b", "kind": "cat"})";
  pack_with(rows, {.labels = path("table.txt"), .label_key = "kind"});
  EXPECT_EQ(labels(), (Texts{{"a.wav", "dog"}, {"b.wav", "cat"}}));
  pack_with(rows, {.labels = put("val.txt", "a.wav 7\nb.wav 3\n"), .name_key = "file"});
  EXPECT_EQ(labels(), (Texts{{"a.wav", "7"}, {"b.wav", "3"}}));
  EXPECT_EQ(column("kind").at("a.wav"), "dog");
}

TEST_F(Metadata, SegmentsAreItemsAndStayInOneShard) {
  put("source/long.wav", testing::ramp_wav(0, 8000));
  const fs::path far = put("far/other.wav", testing::ramp_wav(5));
  const Manifest made = pack_with(
      fmt::format(R"({{"audio_filepath": "source/long.wav", "offset": 0.5, "duration": 0.00025}}
                     {{"audio_filepath": "{}", "duration": 0.000125}}
                     {{"audio_filepath": "long.wav", "offset": 0.999875}}
                     {{"audio_filepath": "long.wav", "offset": 3, "duration": 1}}
                     {{"audio_filepath": "far/other.wav", "duration": 0.001}})",
                  path("source/long.wav").string()),
      {.shard_size = {.entries = 1}});
  EXPECT_THAT(samples("long@0.5+0.00025.wav"), ElementsAre(4000, 4001));
  EXPECT_THAT(samples("long@0+0.000125.wav"), ElementsAre(0));
  EXPECT_THAT(samples("long@0.999875.wav"), ElementsAre(7999));
  EXPECT_EQ(samples("far/other.wav").size(), 40U);
  EXPECT_EQ(made.rejected.at(0).name, "long@3+1.wav");
  EXPECT_EQ(made.shards.size(), 2U);

  EXPECT_INPUT_ERROR(pack_with(R"({"audio_filepath": "long", "offset": "1,5"})"),
                     ":1: offset must be");
  put("source/other.wav", testing::ramp_wav(6));
  EXPECT_INPUT_ERROR(pack_with(fmt::format("path\n{}\n", far.string())), "which differ");
}

TEST_F(Metadata, HuggingFaceFoldersAreReadByThemselvesAndLoseNoFile) {
  put_clips({"source/train/0.wav", "source/train/1.wav", "source/train/clean/9.wav",
             "source/test/0.wav", "source/2.wav"});
  put("source/train/metadata.csv",
      "file_name,clean_file_name,text\n0.wav,clean/9.wav,a\n2.wav,,b\n");
  put("source/test/metadata.jsonl", R"({"file_name": "0.wav", "text": "c", "votes": 2})");
  put("source/other/metadata.csv", "0|Not \"one of theirs\xff");
  const Manifest made = pack();
  EXPECT_EQ(column("text"),
            (Texts{{"2.wav", ""}, {"test/0.wav", "c"}, {"train/0.wav", "a"}, {"train/1.wav", ""}}));
  EXPECT_EQ(made.tallies.at("files without a row"), 2);
  EXPECT_EQ(made.tallies.at("files of other columns"), 1);
  EXPECT_EQ(pack({.metadata = "none", .overwrite = true}).items, 5);

  EXPECT_EQ(pack({.name_key = "clean_file_name", .overwrite = true}).items, 1);
  EXPECT_EQ(samples("train/0.wav").at(0), 3);
  EXPECT_INPUT_ERROR(pack({.name_key = "odd_file_name"}), "no table");
}

TEST_F(Metadata, TranscriptsAreFoundBesideTheirClips) {
  put_clips({"source/19/198/19-198-0000.wav", "source/26/495/26-495-0001.wav"});
  put("source/19/198/19-198.trans.txt", "19-198-0000 IT'S  ONE, TWO\n");
  put("source/26/495/26-495.trans.txt", "26-495-0001 THREE\r\n");
  EXPECT_THAT(pack().settings.fields, ElementsAre("id", "text", "speaker", "chapter"));
  EXPECT_EQ(column("text").at("19/198/19-198-0000.wav"), "IT'S  ONE, TWO");
  EXPECT_EQ(column("speaker").at("26/495/26-495-0001.wav"), "26");
}

TEST_F(Metadata, AnArraysRowsAreDescribedByPositionOrByName) {
  put("x.npy", encode_npy({ElementType::kUInt8, {3, 1}, "abc"}));
  const PackOptions rows{.kind = StoreKind::kArray, .source = "x.npy"};
  pack_with("score\n0.5\n-1\n2e3\n", rows);
  EXPECT_EQ(column("score"), (Texts{{"0", "0.5"}, {"1", "-1"}, {"2", "2e3"}}));
  EXPECT_INPUT_ERROR(pack_with("id,score\n2,a\n0,b\n1,c\n", rows), "--name-key 'id'");
  EXPECT_INPUT_ERROR(pack_with("id,score\n2,a\n0,b\n", rows), "2 rows for 3 items");
  pack_with("id,score\n2,a\n0,b\n", {.kind = rows.kind, .source = rows.source, .name_key = "id"});
  EXPECT_EQ(column("score"), (Texts{{"0", "b"}, {"2", "a"}}));
}

TEST_F(Metadata, ClassesAreNamedInComposedForm) {
  put_clips({"source/cafe\u0301/a.wav", "source/caf\u00e9/b.wav", "source/cafz/c.wav"});
  EXPECT_THAT(pack({.labels = "folders"}).settings.label_names, ElementsAre("cafz", "caf\u00e9"));
}

TEST(TagLists, AreToldFromNamesWithCommasOrSpaces) {
  const auto check = [](const std::vector<std::string>& texts) {
    LabelPlaces places;
    for (const std::string& text : texts) places[text] = "here";
    refuse_tag_lists(places);
  };
  using Labels = std::vector<std::vector<std::string>>;
  for (const auto& tags : Labels{{"speech,music", "speech"},
                                 {"a, b", "b, c", "a, c"},
                                 {"a|b", "b|a"},
                                 {"['a']", "['b']"},
                                 {"rust scab", "rust", "scab", "healthy"}}) {
    EXPECT_INPUT_ERROR(check(tags), "\"classes\"") << tags[0];
  }
  for (const auto& names :
       Labels{{"tench, Tinca tinca", "maillot", "maillot, tank suit", "crane"},
              {"Paris, France", "Paris, Texas", "Lyon, France", "Austin, Texas"},
              {"hot dog", "dog", "teddy bear", "bear"},
              {"red shirt", "blue shirt", "red dress", "blue dress"},
              {"1 000", "1", "000"},
              {"[unknown]", "cat"}}) {
    EXPECT_NO_THROW(check(names)) << names[0];
  }
}

}  // namespace
}  // namespace lockstep
