#include "media/table.h"

#include <rapidcheck.h>

#include "media/csv.h"
#include "support/files.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;

class Tables : public ::testing::Test {
 protected:
  fs::path saved(std::string_view text) const {
    write_file(folder_ / "table.csv", text, /*durable=*/false);
    return folder_ / "table.csv";
  }
  std::vector<std::string> labels(std::string_view text, const std::string& column = "") const {
    return read_label_table(saved(text), index_, column);
  }
  std::vector<int64_t> listed(std::string_view text) const {
    return read_name_list(saved(text), index_);
  }

  testing::TemporaryFolder folder_;
  NameIndex index_{{"a/é.jpg", "b, c.jpg", "clip07.jpg"}};
};

TEST_F(Tables, HoweverItWasSavedATableReadsTheSame) {
  for (const std::string_view text : {
           "a/é.jpg,x\n\"b, c.jpg\",y\nclip07.jpg,z",
           ("\xef\xbb\xbf"
            "a\\é.jpg;x\r\nb, c.jpg;y\r\nclip07.jpg;z\r\n;\r\n"),
           "sep=;\nPets, 2024;;\n\nfile;kind;\na/\xe9.jpg;x;\n\nb, c.jpg; y ;\nclip07.jpg;z;\n",
           "kind\tfile\rx\tC:\\data\\a\\é.jpg\ry\t./b, c.jpg\rz\t=\"clip07\"\r",
           ",file,note,label\n0,é,\"two\nlines\",x\n1,\"b, c\",,y\n2,clip07,,z\n3,other,,w\n",
           "é   x\n\"b, c.jpg\" y\nclip07 z\n",
       }) {
    EXPECT_THAT(labels(text), ElementsAre("x", "y", "z")) << text;
    EXPECT_THAT(listed(text.substr(0, text.find("3,other"))), ElementsAre(0, 1, 2)) << text;
  }
}

TEST_F(Tables, Utf16IsRead) {
  const std::u16string_view text = u"\ufeffé\t😀\r\n";
  EXPECT_THAT(labels({reinterpret_cast<const char*>(text.data()), 2 * text.size()}),
              ElementsAre("😀", "", ""));
}

TEST_F(Tables, WhatIsUnclearIsNamed) {
  const std::string two = "file,artist,style\nclip07.jpg,Monet,oil\n";
  EXPECT_INPUT_ERROR(labels(two), "choose one of artist, style");
  EXPECT_THAT(labels(two, "Style"), ElementsAre("", "", "oil"));
  EXPECT_THAT(labels(two, "2"), ElementsAre("", "", "Monet"));
  EXPECT_INPUT_ERROR(labels("clip07,x\n\nclip07.jpg,y\n"), "table.csv:3: clip07.jpg has the label");
  EXPECT_INPUT_ERROR(labels("clip07.jpg\n"), "no column of labels");
  EXPECT_INPUT_ERROR(labels("z.png,1\n"), "no row names an item");
  EXPECT_INPUT_ERROR(labels("PK\x03\x04"), "save it as CSV");
}

TEST_F(Tables, AMisspeltNameIsNotTakenForATitle) {
  EXPECT_THAT(listed("Held out\n# why\nb, c.jpg\nb, c\n"), ElementsAre(1));
  EXPECT_THAT(listed("\r\n"), ElementsAre());
  EXPECT_INPUT_ERROR(listed("clip07\na/è.jpg\n"), ":2: no item is named 'a/è.jpg'; did you mean");
  EXPECT_INPUT_ERROR(listed("clip07\na/e\u0301.jpg\n"), "accents as separate characters");
  EXPECT_INPUT_ERROR(listed("gone.jpg\nclip07\n"), ":1: no item is named");
  EXPECT_INPUT_ERROR(listed("clip06\nclip07\n"), ":1: no item is named");
}

TEST(NameIndex, FindsShortenedNamesOnlyWhereTheyAreClear) {
  const NameIndex index({"cats/1.jpg", "cats/1.txt", "cats/2.jpg", "dogs/2.jpg", "x/0042.jpg", "2"},
                        MediaKind::kImage);
  EXPECT_EQ(index.find("1"), 0);
  EXPECT_EQ(index.find("/data/dogs/2"), 3);
  EXPECT_EQ(index.find("42"), 4);
  EXPECT_EQ(index.find("2"), 5);
  EXPECT_EQ(index.find("2.jpg"), NameIndex::kAmbiguous);
  EXPECT_EQ(index.find("dogs/1.jpg"), std::nullopt);
  EXPECT_EQ(index.find("ats/1.jpg"), std::nullopt);
}

TEST(Csv, QuotedCellsRoundTrip) {
  EXPECT_TRUE(rc::check([] {
    const auto cell = rc::gen::nonEmpty(
        rc::gen::container<std::string>(rc::gen::elementOf(std::string("a,;\"\n="))));
    const auto cells = *rc::gen::nonEmpty(rc::gen::container<std::vector<std::string>>(cell));
    std::string text;
    for (const std::string& value : cells) {
      text += '"';
      for (const char c : value) text.append(c == '"' ? 2 : 1, c);
      text += "\",";
    }
    const std::vector<CsvRow> rows = parse_csv(text, ',');
    RC_ASSERT(rows.size() == size_t{1} && rows[0].cells == cells);
  }));
}

}  // namespace
}  // namespace lockstep
