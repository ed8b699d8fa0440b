#include "store/table/table.h"

#include <rapidcheck.h>

#include "store/table/csv.h"
#include "store/table/spelling.h"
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
  std::vector<std::string> labels(std::string_view text, const TableOptions& options = {}) const {
    std::vector<std::string> texts;
    for (const TableLabel& label : read_label_table(saved(text), index_, options)) {
      texts.push_back(label.text);
    }
    return texts;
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
           "sep=;\nPets, 2024;;\n\nfile;kind;\na/é.jpg;x;\n\nb, c.jpg; y ;\nclip07.jpg;z;\n",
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

TEST_F(Tables, NoEncodingIsGuessed) {
  const std::string_view text = "clip07,x\n\xe9,\x80\n";
  EXPECT_INPUT_ERROR(labels(text), "table.csv:2: the file's encoding is not UTF-8");
  EXPECT_THAT(labels(text, {.encoding = {"windows-1252"}}), ElementsAre("€", "", "x"));
  EXPECT_THAT(labels("\xef\xbb\xbfé,€", {.encoding = {"windows-1252"}}), ElementsAre("€", "", ""));
  EXPECT_INPUT_ERROR(labels(text, {.encoding = {"klingon"}}), "'klingon' is no known encoding");
  EXPECT_INPUT_ERROR(labels({"a\0,\0b\0", 6}), "table.csv:1: the file's encoding");
}

class NumberedFiles : public Tables {
 protected:
  NumberedFiles() { index_ = NameIndex({"0.png", "1.png", "2.png"}, MediaKind::kImage); }
};

TEST_F(NumberedFiles, ARowIndexYieldsToTheNames) {
  for (const std::string_view text : {
           ",filename,label\n0,2.png,c\n1,0.png,a\n2,1.png,b\n",
           "id,file,kind\n0,2.png,c\n1,0.png,a\n2,1.png,b\n",
           "0,2.png,c\n1,0.png,a\n2,1.png,b\n",
           ",0,1\n0,2.png,c\n1,0.png,a\n2,1.png,b\n",
           "0,1\n2.png,c\n0.png,a\n1.png,b\n",
           ",Unnamed: 0,id,label\n0,0,2,c\n1,1,0,a\n2,2,1,b\n",
           "index,id,label\n1,2.0,c\n2,0.0,a\n0,1.0,b\n",
           R"("","id","kind"
"1",2,"c"
"2",0,"a"
"3",1,"b")",
           R"("file" "label"
"1" "2.png" "c"
"2" "0.png" "a"
"3" "1.png" "b")",
           "Batch,1\nlabel,id\nc,2\na,0\nb,1\n",
           ",label\n0,a\n1,b\n2,c\n",
       }) {
    EXPECT_THAT(labels(text), ElementsAre("a", "b", "c")) << text;
  }
  EXPECT_THAT(listed(",file\n0,2.png\n"), ElementsAre(2));
  EXPECT_THAT(listed(",0\n0,2\n"), ElementsAre(2));
}

TEST_F(NumberedFiles, TwoReadingsAreBothNamed) {
  const std::string_view pairs = "left,right,label\n0.png,1.png,a\n1.png,2.png,b\n2.png,0.png,c\n";
  EXPECT_INPUT_ERROR(labels(pairs), "'0.png' by column left, but for '1.png' by column right");
  EXPECT_THAT(labels(pairs, {.name_key = "right"}), ElementsAre("c", "a", "b"));
  EXPECT_INPUT_ERROR(labels("id,image_id,label\n0,2,c\n1,0,a\n2,1,b\n"), "two columns");
  EXPECT_INPUT_ERROR(labels(",file,label\n0,2.jpg,c\n1,0.jpg,a\n"), "no row names an item");
  EXPECT_INPUT_ERROR(labels(",id,label\n0,im2,c\n1,im0,a\n2,im1,b\n"), "only the row index");
  EXPECT_INPUT_ERROR(labels("id,label\n1,a\n2,b\n3,c\n"), ":4: no item is numbered 3");
  EXPECT_INPUT_ERROR(labels("0.png,a\n1.PNG,b\n"), ":2: no item is named '1.PNG'");
}

TEST_F(NumberedFiles, QuotesAndSeparatorsShiftNoLabel) {
  for (const std::string_view text : {
           "0.png\t\"Opened\ta\n1.png\tplain\tb\n2.png\tclosed\"\tc\n",
           "0.png|\"Opened|a|closed\"\n1.png||b|\n2.png||c|\n",
           "a\tb\tc\n0.png\t\"two\nlines\"\ta\n1.png\t\"a\ttab\"\tb\n2.png\t\t\"c\"\n",
       }) {
    EXPECT_THAT(labels("\n" + std::string(text), {.label_key = "3"}), ElementsAre("a", "b", "c"))
        << text;
  }
  EXPECT_INPUT_ERROR(labels("name,text,label\n0.png,\"Opened,a\n1.png,closed\",b\n"),
                     ":2: a quote opens here");
  EXPECT_INPUT_ERROR(labels("name,label\n0.png,a\n1.png,coat, long\n"), ":3: this row has 3 cells");
  EXPECT_INPUT_ERROR(labels("name,label\n0.png,1,000\n1.png,2,000\n"), ":2: this row has 3 cells");
  EXPECT_INPUT_ERROR(labels("0.png sea lion\n1.png cat\n"), ":1: this row has 3 cells");
  EXPECT_THAT(labels("name,label\n0.png,a,\n1.png\n2.png,c\n"), ElementsAre("a", "", "c"));
}

class ArrayRows : public Tables {
 protected:
  ArrayRows() { index_ = NameIndex({"0", "1", "2"}, MediaKind::kArray); }
};

TEST_F(ArrayRows, AreNamedByTheirNumbers) {
  for (const std::string_view text : {
           ",label\n0,a\n1,b\n2,c\n",
           ",0\n0,a\n1,b\n2,c\n",
           ",file,label\n0,x.png,a\n1,y.png,b\n2,z.png,c\n",
           ",row,label\n0,2,c\n1,0,a\n2,1,b\n",
           ",id,label\n0,1,a\n1,2,b\n2,3,c\n",
           "# id label\n2.000000e+00 c\n0.000000e+00 a\n1.000000e+00 b\n",
           "ImageId,Label\n1,a\n2,b\n3,c\n",
           "\"\",\"x\"\n\"1\",\"a\"\n\"2\",\"b\"\n\"3\",\"c\"\n",
       }) {
    EXPECT_THAT(labels(text), ElementsAre("a", "b", "c")) << text;
  }
  EXPECT_THAT(labels("label,id\n1,0\n2,1\n0,2\n"), ElementsAre("1", "2", "0"));
  EXPECT_THAT(labels("1,0\n0,1\n1,2\n"), ElementsAre("1", "0", "1"));
}

TEST_F(ArrayRows, AnIndexThatMayHaveMovedIsRefused) {
  const std::string_view both = ",id,label\n0,2,c\n1,0,a\n2,1,b\n";
  EXPECT_INPUT_ERROR(labels(both), "'0' by column 1 (the row index), but for '2' by column id");
  EXPECT_THAT(labels(both, {.name_key = "id"}), ElementsAre("a", "b", "c"));
  EXPECT_THAT(labels(both, {.name_key = "1"}), ElementsAre("c", "a", "b"));
  EXPECT_INPUT_ERROR(labels(",label\n2,c\n0,a\n1,b\n"), "is out of order");
  EXPECT_INPUT_ERROR(labels(",file,label\n0,2.png,c\n1,0.png,a\n2,1.png,b\n"), "or for row 2");
  EXPECT_INPUT_ERROR(labels(",label\n0,a\n1,c\n"), "counts 2 rows, but the array has 3");
  EXPECT_INPUT_ERROR(labels(",label\n0,a\n1,b\n2,c\n3,d\n"), "no item is numbered 3");
  EXPECT_INPUT_ERROR(labels("id;label\n0;a\n1.000;b\n"), "may be 1 or 1000");
}

TEST(Spelling, NumbersOrderNames) {
  EXPECT_TRUE(is_less_by_numbers("a2/9.png", "a2/010.png"));
  EXPECT_TRUE(is_less_by_numbers("a2/9.png", "a10/1.png"));
  EXPECT_FALSE(is_less_by_numbers("b1", "a2"));
  EXPECT_FALSE(is_less_by_numbers("07", "7") || is_less_by_numbers("7", "07"));
}

TEST_F(Tables, WhatIsUnclearIsNamed) {
  const std::string two = "file,artist,style\nclip07.jpg,Monet,oil\n";
  EXPECT_INPUT_ERROR(labels(two), "choose one of artist, style");
  EXPECT_THAT(labels(two, {.label_key = "Style"}), ElementsAre("", "", "oil"));
  EXPECT_THAT(labels(two, {.label_key = "2"}), ElementsAre("", "", "Monet"));
  EXPECT_INPUT_ERROR(labels("clip07,x\n\nclip07.jpg,y\n"), "table.csv:3: clip07.jpg has the label");
  EXPECT_INPUT_ERROR(labels("clip07.jpg\n"), "no column of labels");
  EXPECT_INPUT_ERROR(labels("path\tsentence\nclip07\tHello.\n"), "free text");
  EXPECT_INPUT_ERROR(labels("z.png,1\n"), "no row names an item");
  EXPECT_INPUT_ERROR(labels("PK\x03\x04"), "save it as CSV");
}

TEST_F(Tables, AMisspeltNameIsNotTakenForATitle) {
  EXPECT_THAT(listed("Held out\n# why\nb, c.jpg\nb, c\n"), ElementsAre(1));
  EXPECT_THAT(listed("\r\n"), ElementsAre());
  EXPECT_INPUT_ERROR(listed("clip07\na/è.jpg\n"), ":2: no item is named 'a/è.jpg'; did you mean");
  EXPECT_INPUT_ERROR(listed("gone.jpg\nclip07\n"), ":1: no item is named");
  EXPECT_INPUT_ERROR(listed("clpi07\nb, c\n"), ":1: no item is named");
  EXPECT_THAT(listed("# old/clip07.jpg\nb, c.jpg\n"), ElementsAre(1));
  EXPECT_INPUT_ERROR(listed("clip06\nclip07\n"), ":1: no item is named");
}

TEST_F(Tables, AccentsMatchWhetherComposedOrApart) {
  EXPECT_THAT(labels("clip07,x\na/e\u0301.jpg,y\n"), ElementsAre("y", "", "x"));
  const NameIndex apart({"the\u0301/\u1112\u1161\u11ab.jpg", "\xff.jpg"});
  EXPECT_EQ(apart.find("th\u00e9/\ud55c.jpg"), 0);
  EXPECT_EQ(apart.find("\u1112\u1161\u11ab"), 0);
  EXPECT_EQ(apart.find("\xff"), 1);
  const NameIndex both({"e\u0301.jpg", "\u00e9.jpg"});
  EXPECT_EQ(both.find("e\u0301.jpg"), 0);
  EXPECT_EQ(both.find("\u00e9.jpg"), 1);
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
