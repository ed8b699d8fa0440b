// An input is a tar. Its headers' checksums are put right, or hardly any change would be read.
#include <set>

#include "core/utf8.h"
#include "fuzz/target.h"
#include "store/made_tars.h"
#include "store/pack/tar_files.h"

namespace lockstep::fuzz {
namespace {

bool run_tar(std::string_view input) {
  const fs::path file = scratch_file("a.tar", testing::with_tar_checksums(std::string(input)));
  Source source{.folder = file.parent_path(), .files = {{describe_file(file)}}};
  if (!accepts([&] { open_tars({.kind = StoreKind::kImage}, source); })) return false;
  const std::vector<FilePart>& parts = source.files.at(0).parts;
  require(source.records.rows() == std::ssize(parts), "each sample has a record");
  std::set<std::string> names;
  for (const FilePart& part : parts) {
    require(names.insert(part.name).second, "each sample has a name of its own");
    require(part.name.starts_with("a.tar/") && part.name.find("/../") == std::string::npos,
            "a name stays below its tar's");
    require(part.size >= 0 && part.start + part.size <= input.size(), "a member lies in the tar");
  }
  for (const std::string& title : source.records.columns()) {
    require(is_utf8(title), "a manifest can hold the titles");
  }
  return true;
}

std::vector<std::string> tar_seeds() {
  return {
      testing::tar_bytes({{"./d/0.png", "x"}, {"./d/0.cls", "7\n"}, {"1.png", "d/0.png", '1'}}),
      testing::tar_bytes({{"0.json", R"({"a": [1], "txt": "b"})"}, {"0.jpg", ""}, {"0.txt", "c"}}),
      testing::tar_bytes(
          {{"pax", "18 path=../\u00e9.png\n", 'x'}, {"e.png", ""}, {"\u00e9.png", "e", '2'}})};
}

}  // namespace

Target tar_target() {
  return {"tar",
          run_tar,
          tar_seeds,
          {"ustar", ".png", ".cls", ".json", ".txt", "../", "._", " path=", " size=", "GNU.sparse.",
           "77777777777"}};
}

}  // namespace lockstep::fuzz
