// An input is read as --set assignments, parted by zero bytes, and as a recipe that extends
// another.
#include "core/text.h"
#include "core/utf8.h"
#include "fuzz/target.h"
#include "recipe/overrides.h"

namespace lockstep::fuzz {
namespace {

constexpr std::string_view kBaseRecipe = R"([run]
batch = 4
[[phases]]
name = "fit"
optimizer = { type = "adam", lr = 1e-3 }
losses = [{ key = "a" }, { type = "l1" }, { type = "l1", out = ["b"] }]
)";

const Node& base_recipe() {
  static const Node kTree = parse_toml(kBaseRecipe);
  return kTree;
}

// A run resumes from the recipe that it wrote.
void require_reads_back(const Node& tree) {
  const std::string text = to_toml(tree);
  require(to_toml(parse_toml(text)) == text, "a recipe reads back");
}

bool check_assignments(std::string_view input) {
  Node tree = base_recipe();
  do {
    const std::string assignment(input.substr(0, input.find('\0')));
    input.remove_prefix(std::min(input.size(), assignment.size() + 1));
    if (double seconds = 0;
        accepts([&] { seconds = parse_duration(assignment.substr(assignment.find('=') + 1)); })) {
      require(seconds >= 0 && seconds * 1e9 < 0x1p63, "a clock can hold a length of time");
    }
    if (!accepts([&] { apply_override(tree, assignment); })) return false;
  } while (!input.empty());
  require_reads_back(tree);
  return true;
}

bool check_extension(std::string_view input) {
  Node over;
  if (!accepts([&] { over = parse_toml(input); })) return false;
  Node tree = base_recipe();
  merge_recipes(tree, std::move(over));
  require_reads_back(tree);
  return true;
}

bool run_set(std::string_view input) {
  const std::string shown = printable(input);
  require(is_utf8(shown) && printable(shown) == shown, "a message can quote any input");
  const bool is_recipe = check_extension(input);
  return check_assignments(input) || is_recipe;
}

std::vector<std::string> set_seeds() {
  return {std::string(kBaseRecipe),
          std::string("run.batch=8") + '\0' + "run.time_limit=1h30m",
          "run.timeout=2-04:00:00",
          "phases.fit.losses.a.weight=-2.5e3",
          "phases.0.losses.2={ type = 'mse', in = [\"x\\u00e9\", true] }",
          "phases=[{ name = \"fit\", clip_norm = inf }, { name = \"\"\"new\"\"\" }]",
          "data.\"a.b\".store=../stores/é # 1"};
}

}  // namespace

Target set_target() {
  return {"set",
          run_set,
          set_seeds,
          {"phases",
           "losses",
           "optimizer",
           "fit",
           "name",
           "type",
           "out",
           "key",
           "l1",
           "[[",
           "]]",
           "{a=",
           "\"\"\"",
           "'''",
           "\\u0000",
           "\\U0010ffff",
           "nan",
           "0x7f",
           "1_0",
           "1e-320",
           "9223372036854775807",
           "1979-05-27T07:32:00Z",
           ".a.a.a.a.a.a.a.a",
           "\xc2\xa0",
           "\xe3\x80\x80"}};
}

}  // namespace lockstep::fuzz
