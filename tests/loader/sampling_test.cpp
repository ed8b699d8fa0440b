#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/random.h"
#include "loader/data_fixture.h"

namespace lockstep::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using Names = std::vector<std::string>;

class Sampling : public DataFixture {
 protected:
  /// Item i is named by `pattern`. Its samples start at i.
  void write(const std::string& store, int64_t count, const std::string& pattern = "{}.wav",
             const std::function<void(int64_t, PackedItem&)>& edit = {}, const Names& fields = {},
             const Names& classes = {}) const {
    std::vector<PackedItem> clips;
    for (int64_t i = 0; i < count; ++i) {
      clips.push_back(ramp_clip(fmt::format(fmt::runtime(pattern), i), 4, i));
      if (edit) edit(i, clips.back());
    }
    write_store(folder_ / store, StoreKind::kAudio, clips, 64, classes, fields);
  }
  static void make_copy_of(PackedItem& item, int64_t other) {
    item.bytes = ramp_clip("", 4, other).bytes;
  }

  static Names names_in(const MicroBatch& batch, const std::string& key = "a") {
    Names names;
    for (const SampleOrigin& origin : batch.origins.at(key)) names.push_back(origin.name);
    return names;
  }
  Names held(std::string_view toml) const { return names_in(open(toml).validation(0, 100'000)); }
  static std::set<int64_t> contents(const MicroBatch& batch) {
    const std::vector<int64_t> firsts = starts(batch, "a");
    return {firsts.begin(), firsts.end()};
  }
  static void expect_no_leak(const Dataset& data) {
    const std::set<int64_t> trained = contents(data.training(0, 0, data.training_items()));
    for (const int64_t content : contents(data.validation(0, 100'000)))
      EXPECT_FALSE(trained.contains(content)) << content;
  }
  /// Any cut of the positions gives the same samples, in a fresh dataset too.
  static void expect_function_of_position(const DataTables& all) {
    const Names whole = names_in(Dataset(all).training(5, 1000, 700));
    const Dataset again(all);
    for (int64_t first = 693; first >= 0; first -= 7)
      EXPECT_EQ(names_in(again.training(5, 1000 + first, 7)),
                Names(&whole[first], &whole[first] + 7));
    EXPECT_NE(names_in(again.training(6, 1000, 700)), whole);
  }
};

// Runs that are under way depend on these names: see kRandomVersion before changing one.
TEST_F(Sampling, TestVectors) {
  write("s", 40, "a/{:02}.wav", [](int64_t i, PackedItem& item) {
    item = ramp_clip(item.name, 1 + (i * 7 % 13), i);
    item.label = i % 5 / 3;
  });
  write("t", 3);
  EXPECT_THAT(held("a = { store = 's', validation = 0.1 }"),
              ElementsAre("a/03.wav", "a/14.wav", "a/34.wav", "a/36.wav"));
  const auto items = [&](const char* toml) {
    DataTables all = tables(toml);
    all.at("a").step_samples = 3;
    std::vector<int64_t> found;
    const MicroBatch batch = Dataset(all).training(1, 6'000'000'000, 6);
    for (const SampleOrigin& origin : batch.origins.at("a")) found.push_back(origin.item);
    return found;
  };
  EXPECT_THAT(items("a = { store = ['s', 't'], weights = [2, 1] }"),
              ElementsAre(24, 14, 40, 0, 36, 41));
  EXPECT_THAT(items("a = { store = 's', balance = 'label' }"), ElementsAre(8, 7, 23, 17, 31, 19));
  EXPECT_THAT(items("a = { store = 's', bucket_by_length = true }"),
              ElementsAre(6, 19, 32, 22, 9, 35));
}

TEST_F(Sampling, ASplitFollowsFromStemsAndItsSeed) {
  write("s", 3000);
  write("reversed", 3000, "{}",
        [](int64_t i, PackedItem& item) { item.name = fmt::format("{}.flac", 2999 - i); });
  const Names some = held("a = { store = 's', validation = 0.02, split_seed = 3 }");
  EXPECT_EQ(some.size(), 60);
  Names others = held("a = { store = 'reversed', validation = 0.02, split_seed = 3 }");
  std::ranges::reverse(others);
  for (std::string& name : others) name.replace(name.find("flac"), 4, "wav");
  EXPECT_EQ(others, some);
  EXPECT_NE(held("a = { store = 's', validation = 0.02, split_seed = 4 }"), some);
  EXPECT_THAT(held("a = { store = 's', validation = 0.05, split_seed = 3 }"), IsSupersetOf(some));
  EXPECT_EQ(held("a = { store = 's', validation = 1e-6 }").size(), 1);
}

TEST_F(Sampling, CopiesStayOnOneSide) {
  write("s", 300, "{}.wav", [](int64_t i, PackedItem& item) { make_copy_of(item, i % 100); });
  write("t", 100);
  const Dataset data = open("a = { store = 's', validation = 0.1 }");
  expect_no_leak(data);
  EXPECT_EQ(data.training_items(), 270);
  expect_no_leak(open("a = { store = ['s', 't'], validation = 0.1 }"));

  write_file(folder_ / "list.txt", "1.wav\n2.wav\n102.wav\n");
  const Dataset listed = open("a = { store = 's', validation = 'list.txt' }");
  expect_no_leak(listed);
  EXPECT_THAT(listed.describe(),
              HasSubstr("294 items for training, 3 for validation, 3 left out as copies"));
  EXPECT_EQ(
      open("a = { store = 's', validation = 'list.txt', join_copies = false }").training_items(),
      297);

  write("same", 9, "{}.wav", [](int64_t, PackedItem& item) { make_copy_of(item, 0); });
  EXPECT_INPUT_ERROR(open("a = { store = 'same', validation = 0.2 }"), "join_copies = false");
}

TEST_F(Sampling, ALargeGroupNeitherFillsNorCutsShortTheValidationSet) {
  write("s", 2000, "{}.wav",
        [](int64_t i, PackedItem& item) {
          if (i >= 1940) make_copy_of(item, 1940);
          item.fields = {i < 1200 ? "host" : fmt::format("guest{}", i % 80)};
        },
        {"speaker"});
  int with_placeholder = 0;
  for (int seed = 0; seed < 30; ++seed) {
    const std::string share = fmt::format("store = 's', validation = 0.025, split_seed = {}", seed);
    const Names some = held("a = { " + share + " }");
    EXPECT_NEAR(some.size(), 50, 10) << seed;
    with_placeholder += static_cast<int>(std::ranges::count(some, "1940.wav"));
    EXPECT_EQ(held("a = { " + share + ", split_by = 'speaker' }").size(), 50) << seed;
  }
  EXPECT_LE(with_placeholder, 2);

  write("half", 200, "{}.wav",
        [](int64_t i, PackedItem& item) { make_copy_of(item, std::min<int64_t>(i, 100)); });
  for (int seed = 0; seed < 60; ++seed) {
    const auto table =
        fmt::format("a = {{ store = 'half', validation = 0.1, split_seed = {} }}", seed);
    EXPECT_EQ(held(table).size(), 20) << seed;
  }
}

TEST_F(Sampling, ARunThatSplitByNamesAloneKeepsItsSplit) {
  write("s", 300, "{}.wav", [](int64_t i, PackedItem& item) { make_copy_of(item, i % 100); });
  DataTables old = tables("a = { store = 's', validation = 0.1 }");
  old.at("a").trained.emplace();
  const auto by_names =
      open("a = { store = 's', validation = 0.1, join_copies = false }").identities();
  EXPECT_NE(open("a = { store = 's', validation = 0.1 }").identities(), by_names);
  append_to_store(folder_ / "s", {ramp_clip("new.wav", 4)});
  for (int resume = 0; resume < 2; ++resume) {
    const Dataset data(old);
    EXPECT_EQ(data.identities(), by_names);
    EXPECT_THAT(data.describe(), HasSubstr("1 not used, which were appended"));
    old.at("a").trained = data.records().at("a");
  }
}

TEST_F(Sampling, ASplitByAColumnHoldsOutWholeGroups) {
  write("s", 200, "{}.wav",
        [](int64_t i, PackedItem& item) {
          item.fields = {fmt::format("p{}", i % 20), i == 7 ? "" : "x", "x"};
          if (i >= 150) make_copy_of(item, i - 149);
        },
        {"speaker", "gaps", "same"});
  const Dataset data = open(
      "a = { store = 's', validation = 0.2, split_by = 'who', fields.who = { type = 'text', column "
      "= 'speaker' } }");
  const Names apart = data.validation(0, 999).texts.at("a_who");
  EXPECT_EQ(apart.size(), 40);
  const MicroBatch trained = data.training(0, 0, data.training_items());
  for (const std::string& speaker : trained.texts.at("a_who"))
    EXPECT_EQ(std::ranges::count(apart, speaker), 0);
  expect_no_leak(data);
  EXPECT_INPUT_ERROR(open("a = { store = 's', validation = 0.2, split_by = 'gaps' }"), "7.wav in");
  EXPECT_INPUT_ERROR(open("a = { store = 's', validation = 0.2, split_by = 'same' }"),
                     "the same 'same'");
  EXPECT_INPUT_ERROR(open("a = { store = 's', validation = 0.2, split_by = 'speakr' }"),
                     "did you mean 'speaker'");
}

TEST_F(Sampling, AMixtureKeepsItsSharesAndEachStoresEpochs) {
  write("s", 50, "s{}");
  write("t", 7, "t{}");
  write("u", 9, "u{}");
  const char* mixed = "a = { store = ['s', 't', 'u'], weights = [5, 3, 2] }";
  std::map<char, Names> drawn;
  for (int64_t step = 0; step < 21; ++step) {
    for (const std::string& name : names_in(open(mixed).training(1, step * 10, 10)))
      drawn[name[0]].push_back(name);
    EXPECT_EQ(drawn['s'].size(), 5 * (step + 1));
    EXPECT_EQ(drawn['t'].size(), 3 * (step + 1));
  }
  for (auto epoch = drawn['t'].begin(); epoch != drawn['t'].end(); epoch += 7)
    EXPECT_EQ(std::set(epoch, epoch + 7).size(), 7);
  expect_function_of_position(tables(mixed));
  const Names by_size = names_in(open("a.store = ['s', 't', 'u']").training(1, 66, 66));
  EXPECT_EQ(std::set(by_size.begin(), by_size.end()).size(), 66);
  EXPECT_INPUT_ERROR(open("a = { store = ['s', 't'], weights = [1] }"), "each of the 2 stores");
}

TEST_F(Sampling, BalanceDrawsEveryClassInEveryRound) {
  write("s", 100, "{}.wav",
        [](int64_t i, PackedItem& item) {
          item.label = i < 2 ? 0 : 1 + (i / 90);
          item.fields = {fmt::format("{}c{}", i % 2 == 0 ? " " : "", item.label)};
        },
        {"group"});
  for (const char* toml : {"a = { store = 's', balance = 'label' }",
                           "a = { store = 's', balance = 'group', fields.group = 'class' }"}) {
    const MicroBatch batch = open(toml).training(2, 0, 3 * 88);
    const at::Tensor rounds = std::get<0>(tensor(batch, "a_label").view({-1, 3}).sort(1));
    EXPECT_TRUE(rounds.eq(at::arange(3)).all().item<bool>());
    EXPECT_EQ(contents(batch).size(), 100);
    expect_function_of_position(tables(toml));
  }
}

TEST_F(Sampling, BucketsSavePaddingAndLoseNoSample) {
  write("s", 1024, "{}.wav", [](int64_t i, PackedItem& item) {
    item = ramp_clip(item.name, 10 + static_cast<int64_t>(Key(i).bits() % 200), i);
  });
  DataTables all = tables("a = { store = 's', bucket_by_length = true }");
  all.at("a").step_samples = 16;
  const Dataset data(all);
  std::set<int64_t> seen;
  std::vector<int64_t> widths;
  double filled = 0;
  double padded = 0;
  for (int64_t first = 1024; first < 2048; first += 16) {
    const MicroBatch batch = data.training(3, first, 16);
    seen.merge(contents(batch));
    filled += tensor(batch, "a_length").sum().item<double>();
    padded += static_cast<double>(tensor(batch, "a").numel());
    widths.push_back(tensor(batch, "a").size(2));
  }
  EXPECT_EQ(seen.size(), 1024);
  EXPECT_GT(filled / padded, 0.98);
  EXPECT_FALSE(std::ranges::is_sorted(widths));
  expect_function_of_position(all);
  for (const int64_t batch : {3, 100, 1000, 2000}) {  // None divides the epoch.
    all.at("a").step_samples = batch;
    EXPECT_EQ(contents(Dataset(all).training(3, 2048, 1024)).size(), 1024) << batch;
  }
  EXPECT_INPUT_ERROR(open("a = { store = 's', bucket_by_length = true, crop = 8 }"), "has no use");
}

TEST_F(Sampling, PartnersMayHaveOtherNames) {
  write("s", 20, "city/{}_left.wav");
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"city/{}_left_mask.flac", "'{}_mask'"},
      {"city/m_{}_left.wav", "'m_{}'"},
      {"city/{}_left.x.flac", "'{}.x'"},
      {"city/{}_left_m.flac", "'{}_m.flac'"},
      {"city/{}_fine.wav", "['{}_left', '{}_fine']"}};
  for (const auto& [names, partner] : cases) {
    write("t", 25, names);
    const std::string toml =
        "a = { store = 's', validation = 0.2 }\nb = { store = 't', paired_with = 'a'";
    const Dataset data = open(fmt::format("{}, partner = {} }}", toml, partner));
    for (const MicroBatch& batch : {data.training(0, 0, 16), data.validation(0, 9)})
      EXPECT_EQ(starts(batch, "a"), starts(batch, "b")) << partner;
    EXPECT_INPUT_ERROR(open(toml + " }"), "say how in `partner`");
  }
  write("mac", 3, "e\xcc\x81{}.wav");
  write("typed", 3, "\xc3\xa9{}.wav");
  EXPECT_EQ(open("a.store = 'mac'\nb = { store = 'typed', paired_with = 'a' }").training_items(),
            3);
}

TEST_F(Sampling, BareNumbersValidateAsPlacesAmongTheClasses) {
  const auto label = [](int64_t i, PackedItem& item) { item.label = i; };
  write("s", 3, "{}.wav", label, {}, {"n01", "n02", "n03"});
  write("digits", 3, "{}.wav", label, {}, {"1", "10", "2"});
  write("val", 3, "{}.wav", label);
  write("from-one", 4, "{}.wav", label);
  const auto labels = [&](const char* toml) {
    return integers(tensor(open(toml).validation(0, 9), "a_label"));
  };
  EXPECT_THAT(labels("a = { store = 's', validation = 'val' }"), ElementsAre(0, 1, 2));
  EXPECT_THAT(
      labels("a = { store = 's', validation = 'val', class_names = ['n03', 'n01', 'n02'] }"),
      ElementsAre(1, 2, 0));
  EXPECT_INPUT_ERROR(open("a = { store = 's', validation = 'from-one' }"), "count from 0");
  EXPECT_INPUT_ERROR(open("a = { store = 'digits', validation = 'val' }"), "go by their names");
}

class Fields : public Sampling {
 protected:
  MicroBatch read(const Names& texts, std::string_view field) const {
    write("s", std::ssize(texts), "{}.wav",
          [&](int64_t i, PackedItem& item) { item.fields = {"", texts[i]}; }, {"other", "f"});
    return open(fmt::format("a = {{ store = 's', shuffle = false, fields.f = {} }}", field))
        .training(0, 0, std::ssize(texts));
  }
  std::vector<int64_t> numbers(const Names& texts, std::string_view field) const {
    return integers(tensor(read(texts, field), "a_f"));
  }
};

TEST_F(Fields, TextIsAsWritten) {
  const Names texts = {" two  words ", "", "007", std::string("a\0b", 3)};
  EXPECT_EQ(read(texts, "'text'").texts.at("a_f"), texts);
}

TEST_F(Fields, ClassesAreNumberedByName) {
  EXPECT_THAT(numbers({"dog", " cat", "", "e\xcc\x81", "\xc3\xa9", "dog "}, "'class'"),
              ElementsAre(1, 0, kNoLabel, 2, 2, 1));
  EXPECT_THAT(numbers({"dog", "Dog"}, "{ type = 'class', names = ['x', 'dog', 'Dog'] }"),
              ElementsAre(1, 2));
  EXPECT_INPUT_ERROR(read({"dog", "Dog"}, "'class'"), "one class or two");
  EXPECT_INPUT_ERROR(read({"3", "3.0"}, "'class'"), "one class or two");
  EXPECT_THAT(numbers({"-1", "1", "1.5", "15"}, "'class'"), ElementsAre(0, 1, 2, 3));
  EXPECT_INPUT_ERROR(read({"a", R"(["a","b"])"}, "'class'"), "read it as \"classes\"");
  EXPECT_INPUT_ERROR(read({"a", "b"}, "{ type = 'class', names = ['a'] }"), "1.wav in");
}

TEST_F(Fields, SeveralClassesComeFromAListOrAStatedSeparator) {
  EXPECT_THAT(numbers({R"(["b", "a"])", "['b']", "[]", "", "a"}, "'classes'"),
              ElementsAre(1, 1, 0, 1, 0, 0, 0, 0, 1, 0));
  EXPECT_THAT(numbers({"a b, c", "c,", "[\"c\"]"}, "{ type = 'classes', separator = ',' }"),
              ElementsAre(1, 1, 0, 1, 0, 1));
  EXPECT_INPUT_ERROR(read({"a,b"}, "'classes'"), "separator");
  EXPECT_INPUT_ERROR(read({"['a' 'b']"}, "'classes'"), "no JSON list");
}

TEST_F(Fields, NumbersAreReadAsPeopleWriteThem) {
  EXPECT_THAT(integers(tensor(read({"1.250", " -2e1 ", "0,5", "+3"}, "'number'"), "a_f") * 4),
              ElementsAre(5, -80, 2, 12));
  EXPECT_INPUT_ERROR(read({"1", "1,250"}, "'number'"), "may mean 1.25 or 1250");
  for (const char* text : {"", "nan", "1e39", "n/a"})
    EXPECT_INPUT_ERROR(read({"1", text}, "'number'"), "1.wav in");
}

TEST_F(Fields, ARunKeepsItsClassesOnAnotherStore) {
  write("s", 3, "{}.wav",
        [](int64_t i, PackedItem& item) { item.fields = {fmt::format("c{}", i)}; }, {"f"});
  write("t", 1, "{}.wav", [](int64_t, PackedItem& item) { item.fields = {"x", "c2"}; },
        {"other", "g"});
  const std::string field = "fields.f = { type = 'class', column = ['f', 'g'] } }";
  DataTables test = tables("a = { store = 't', " + field);
  test.at("a").trained = open("a = { store = 's', " + field).records().at("a");
  test.at("a").validates_all = true;
  const Dataset data(test);
  EXPECT_THAT(integers(tensor(data.validation(0, 5), "a_f")), ElementsAre(2));
  EXPECT_THAT(data.class_names("a_f"), ElementsAre("c0", "c1", "c2"));
  EXPECT_THAT(
      integers(tensor(open("a = { store = ['t', 's'], shuffle = false, " + field).training(0, 0, 4),
                      "a_f")),
      ElementsAre(2, 0, 1, 2));
  EXPECT_INPUT_ERROR(open("a = { store = 's', fields.label = 'class' }"), "which is taken");
}

}  // namespace
}  // namespace lockstep::testing
