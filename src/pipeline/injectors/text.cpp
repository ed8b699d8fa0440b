// Injectors that turn text into ids, and scores into text.

#include <ATen/ATen.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <memory>
#include <set>

#include "core/text.h"
#include "pipeline/injectors/common.h"
#include "pipeline/items.h"
#include "pipeline/true_lengths.h"

namespace lockstep {
namespace {

using CodePoints = std::vector<utf8proc_int32_t>;

// Composing first makes an é one character, whether it was saved as one code point or as two.
CodePoints composed_characters(const std::string& text) {
  utf8proc_uint8_t* mapped = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                   &mapped, static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(mapped, std::free);
  if (size < 0) fail_input("the text \"{}\" is not UTF-8", printable(text));
  CodePoints characters;
  for (utf8proc_ssize_t done = 0; done < size;)
    done += utf8proc_iterate(mapped + done, size - done, &characters.emplace_back());
  return characters;
}

std::string text_of_character(utf8proc_int32_t character) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(character, bytes.data())};
}

std::string name_character(utf8proc_int32_t character) {
  return fmt::format("'{}' (U+{:04X})", printable(text_of_character(character)), character);
}

// The option `alphabet`, whose character i has the id i + 1.
struct Alphabet {
  std::string text;
  CodePoints characters;
  std::map<utf8proc_int32_t, int64_t> ids;

  void declare(Options& o) {
    o.add("alphabet", text, "The characters, in the order of their ids from 1; 0 is the blank.")
        .required();
  }
  void validate() {
    characters = composed_characters(text);
    if (characters.empty()) fail_option("alphabet", "must hold a character, but is empty");
    ids.clear();
    for (const utf8proc_int32_t character : characters) {
      if (!ids.emplace(character, std::ssize(ids) + 1).second)
        fail_option("alphabet", "holds {} twice", name_character(character));
    }
  }
};

class Characters final : public InOutInjector {
 public:
  void declare(Options& o) override {
    declare_keys(o, "Text, which is a list of B strings.",
                 "Gets int64 [B, L], padded with 0; OUT_length gets the true lengths.");
    alphabet_.declare(o);
    o.add("lowercase", lowercase_, "Turns capitals into small letters first.");
    o.add("ignore", ignore_, "Characters to leave out, such as punctuation.");
    o.add("out_text", out_text_, "Gets the text that the ids spell, for a metric to compare with.");
  }
  void validate() override {
    alphabet_.validate();
    for (const utf8proc_int32_t character : composed_characters(ignore_)) {
      if (alphabet_.ids.contains(character))
        fail_option("ignore", "holds {}, which is in the alphabet", name_character(character));
      ignored_.insert(character);
    }
  }
  std::vector<std::string> outputs() const override {
    std::vector<std::string> keys = {out_, out_ + "_length"};
    if (!out_text_.empty()) keys.push_back(out_text_);
    return keys;
  }

  void run(State& state, const Context& context) const override {
    const Value texts = state.at(in_);
    if (!texts.is_list() || texts.list().empty() ||
        !std::ranges::all_of(texts.list(), &Value::is_string)) {
      fail_input("'{}' must be text, such as a field of the type \"text\", but is {}", in_,
                 texts.describe());
    }
    std::vector<std::vector<int64_t>> rows;
    std::vector<int64_t> lengths;
    Values kept;
    for (const Value& text : texts.list()) {
      rows.push_back(ids_of(text.string(), [&] {
        return item_of_sample(context, state.data_key(in_), std::ssize(kept));
      }));
      lengths.push_back(std::ssize(rows.back()));
      std::string spelt;
      for (const int64_t id : rows.back()) spelt += text_of_character(alphabet_.characters[id - 1]);
      kept.emplace_back(std::move(spelt));
    }
    const int64_t size = std::max<int64_t>(std::ranges::max(lengths), 1);
    const at::Tensor ids = at::zeros({std::ssize(rows), size}, at::kLong);
    for (int64_t b = 0; b < std::ssize(rows); ++b)
      std::ranges::copy(rows[b], ids.mutable_data_ptr<int64_t>() + (b * size));

    const std::string source = state.data_key(in_);
    state.set(out_, ids.to(context.device, at::kLong, /*non_blocking=*/true));
    state.set_host_copy(out_, ids, source);
    state.set_padding(out_, {1, at::tensor(lengths), size});
    set_length_key(state, out_, at::tensor(lengths));
    if (!out_text_.empty()) state.set(out_text_, std::move(kept));
  }

 private:
  std::vector<int64_t> ids_of(const std::string& text,
                              const std::function<std::string()>& name_item) const {
    std::vector<int64_t> ids;
    for (const utf8proc_int32_t written : composed_characters(text)) {
      const utf8proc_int32_t character = lowercase_ ? utf8proc_tolower(written) : written;
      if (ignored_.contains(character)) continue;
      const auto found = alphabet_.ids.find(character);
      if (found == alphabet_.ids.end()) {
        const std::string item = name_item();
        fail_input("'{}' holds {}, which is not in the alphabet, in \"{}\"{}; {}", in_,
                   name_character(character), printable(text),
                   item.empty() ? "" : fmt::format(" (for {})", item),
                   alphabet_.ids.contains(utf8proc_tolower(character))
                       ? "set lowercase = true, or add it to 'alphabet'"
                       : "add it to 'alphabet' or to 'ignore'");
      }
      ids.push_back(found->second);
    }
    return ids;
  }

  Alphabet alphabet_;
  bool lowercase_ = false;
  std::string ignore_;
  std::string out_text_;
  std::set<utf8proc_int32_t> ignored_;
};

class CtcDecode final : public InOutInjector {
 public:
  void declare(Options& o) override {
    declare_keys(o, "Scores for each frame: of the blank, and then of each character.",
                 "Gets a list of B strings.");
    alphabet_.declare(o);
    layout_.declare(o);
  }
  void validate() override { alphabet_.validate(); }
  std::vector<std::string> inputs(int64_t /*step*/) const override {
    return layout_.added_to({in_});
  }

  void run(State& state, const Context& context) const override {
    if (context.training)
      fail_input(
          "ctc_decode waits for the device, so no training step may run it; set eval = true");
    const at::Tensor scores = layout_.scores(state, in_);
    const at::Tensor frames = layout_.frames(state, in_).cpu().contiguous();
    if (scores.size(2) != std::ssize(alphabet_.characters) + 1) {
      fail_input(
          "'{}' scores {} classes, but the blank and the alphabet are {}; see also class_dim", in_,
          scores.size(2), alphabet_.characters.size() + 1);
    }
    const at::Tensor best = scores.argmax(2).cpu().contiguous();
    Values texts;
    for (int64_t b = 0; b < best.size(0); ++b) {
      std::string text;
      int64_t previous = 0;
      for (const int64_t id : host_values(best).subspan(b * best.size(1), host_values(frames)[b])) {
        if (id != 0 && id != previous) text += text_of_character(alphabet_.characters[id - 1]);
        previous = id;
      }
      texts.emplace_back(std::move(text));
    }
    state.set(out_, std::move(texts));
    state.set_padding(out_, {});
  }

 private:
  Alphabet alphabet_;
  FrameScores layout_;
};

}  // namespace

void register_text_injectors(Registry<Injector>& all) {
  all.add<Characters>("characters", "Turns text into the ids of its characters.");
  all.add<CtcDecode>("ctc_decode",
                     "Spells out each frame's best class, less repeats and blanks. It needs "
                     "`eval = true`.");
}

}  // namespace lockstep
