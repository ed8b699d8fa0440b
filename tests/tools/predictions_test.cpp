#include <gtest/gtest.h>

#include "support/files.h"
#include "tools/eval_predictions.h"

namespace lockstep {
namespace {

TEST(Predictions, ASpreadsheetReadsTextAsText) {
  for (const std::string text :
       {"=1+1", " @SUM(A1)", "+49", "-x", "\tx", "＝A1", "'tis", "#N/A", "007", "1e5", "1.50",
        "3/4", "12:30 PM", "50%", "SEPT2", "1-Mar", "True", "123456789012345678"})
    EXPECT_EQ(as_spreadsheet_text(text), "'" + text);
  for (const std::string text : {"", "0", "17", "cat", "007.wav", "LJ001-0002", "a/1", "may", "1_2",
                                 "2; 4", "x = 1", "日本"})
    EXPECT_EQ(as_spreadsheet_text(text), text);
}

TEST(Predictions, AreQuotedAndReplaceOnlyTheirOwnKind) {
  const testing::TemporaryFolder folder;
  MeasuredSet set{.key = "validation/wer", .table = "speech"};
  set.origins = {{.name = "007"}};
  set.results = {{.prediction = "=a,\"b\"", .target = "é\nf", .score = 0.5}};
  const std::map<std::string, std::string> files = {
      {"a.CSV",
       "\xEF\xBB\xBFitem,table,prediction,target,wer/score\n"
       "'007,speech,\"'=a,\"\"b\"\"\",\"é\nf\",0.5\n"},
      {"a.jsonl", R"({"item":"007","table":"speech","prediction":"=a,\"b\"","target":"é\nf",)"
                  "\"wer/score\":0.5}\n"}};
  for (const auto& [name, text] : files) {
    write_predictions(folder / name, {set});
    EXPECT_EQ(read_file(folder / name), text);
    EXPECT_NO_THROW(check_predictions_file(folder / name));
    write_file(folder / name, "item,prediction\n");
    EXPECT_THROW(check_predictions_file(folder / name), InputError);
  }
}

}  // namespace
}  // namespace lockstep
