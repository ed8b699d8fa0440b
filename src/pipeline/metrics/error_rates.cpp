// Word and character error rates. Texts are split as jiwer splits them.

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "core/utf8.h"
#include "pipeline/metrics/edit_distance_kernel.h"
#include "pipeline/metrics/metric.h"

namespace lockstep {
namespace {

using Tokens = std::vector<int32_t>;

// This is some two hours of speech in characters, and takes half a minute to align.
constexpr size_t kMostTokens = 100'000;

// These are the characters that Python's str.isspace takes for space.
bool is_white_space(int32_t code) {
  const int direction = utf8proc_get_property(code)->bidi_class;
  return utf8proc_category(code) == UTF8PROC_CATEGORY_ZS || direction == UTF8PROC_BIDI_CLASS_WS ||
         direction == UTF8PROC_BIDI_CLASS_B || direction == UTF8PROC_BIDI_CLASS_S;
}

// Words end at a space, or at two or more white characters of any kind.
Tokens number_words(const Tokens& characters, std::map<Tokens, int32_t>& vocabulary) {
  Tokens words;
  Tokens word;
  const auto end_word = [&] {
    if (word.empty()) return;
    const auto next = static_cast<int32_t>(vocabulary.size());
    words.push_back(vocabulary.try_emplace(std::exchange(word, {}), next).first->second);
  };
  for (auto at = characters.begin(); at != characters.end();) {
    const auto after = std::find_if_not(at, characters.end(), is_white_space);
    if (*at == ' ' || after - at > 1) {
      end_word();
      at = after;
    } else {
      word.push_back(*at++);
    }
  }
  end_word();
  return words;
}

class ErrorRateMetric final : public Metric {
 public:
  explicit ErrorRateMetric(bool of_words) : of_words_(of_words) {}

  void declare(Options& options) override {
    Metric::declare(options);
    options.add("lowercase", lowercase_, "Compares both texts in lower case.");
    options.add("remove_punctuation", remove_punctuation_,
                "Deletes all of Unicode's punctuation from both, apostrophes included.");
    options.add("unicode", unicode_, "Brings both texts to this normal form first.")
        .one_of({"NFC", "NFKC"});
  }
  std::optional<std::string> mode() const override { return "min"; }

  ItemResult measure(const MetricItem& item) const override {
    // Each crop of a recording is given the whole transcript, and gives a piece of it.
    const std::string& first = text_of(item.parts[0].target, target());
    const bool share_target = std::ranges::all_of(item.parts, [&](const MetricSample& part) {
      return text_of(part.target, target()) == first;
    });
    std::string heard = text_of(item.parts[0].prediction, prediction());
    std::string said = first;
    for (const MetricSample& part : item.parts.subspan(1)) {
      heard += ' ' + text_of(part.prediction, prediction());
      if (!share_target) said += ' ' + text_of(part.target, target());
    }
    std::map<Tokens, int32_t> vocabulary;
    const Tokens given = tokens_of(heard, prediction(), vocabulary);
    const Tokens wanted = tokens_of(said, target(), vocabulary);
    ItemResult result{.prediction = std::move(heard), .target = std::move(said)};
    result.sum = static_cast<double>(edit_distance(given, wanted));
    result.count = static_cast<double>(wanted.size());
    result.score = result.sum / std::max(result.count, 1.0);
    return result;
  }

 private:
  static const std::string& text_of(const Value& value, const std::string& key) {
    if (value.is_string()) return value.string();
    fail_input("'{}' must be a list of texts, but a sample of it is {}; decode it first", key,
               value.describe());
  }

  std::string in_normal_form(const std::string& text) const {
    if (!unicode_) return text;
    const int form =
        UTF8PROC_STABLE | UTF8PROC_COMPOSE | (unicode_ == "NFKC" ? UTF8PROC_COMPAT : 0);
    utf8proc_uint8_t* bytes = nullptr;
    const auto size = utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()),
                                   std::ssize(text), &bytes, static_cast<utf8proc_option_t>(form));
    const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(bytes, std::free);
    if (size < 0) fail("cannot normalise a text: {}", utf8proc_errmsg(size));
    return {bytes, bytes + size};
  }

  Tokens tokens_of(const std::string& written, const std::string& key,
                   std::map<Tokens, int32_t>& vocabulary) const {
    if (!is_utf8(written)) fail_input("its text in '{}' is not UTF-8", key);
    const std::string text = in_normal_form(written);
    const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
    Tokens tokens;
    for (utf8proc_ssize_t at = 0; at < std::ssize(text);) {
      int32_t code = 0;
      at += utf8proc_iterate(bytes + at, std::ssize(text) - at, &code);
      if (remove_punctuation_ && *utf8proc_category_string(code) == 'P') continue;
      if (tokens.empty() && is_white_space(code)) continue;
      // Going through upper case gives both of Greek's small sigmas the same letter.
      const bool is_final_sigma = code == 0x3C2;
      tokens.push_back(lowercase_ ? utf8proc_tolower(is_final_sigma ? utf8proc_toupper(code) : code)
                                  : code);
    }
    while (!tokens.empty() && is_white_space(tokens.back())) tokens.pop_back();
    if (of_words_) tokens = number_words(tokens, vocabulary);
    if (tokens.size() > kMostTokens) {
      fail_input("its text in '{}' has {} {}, and at most {} can be aligned; split the item", key,
                 tokens.size(), of_words_ ? "words" : "characters", kMostTokens);
    }
    return tokens;
  }

  bool of_words_;
  bool lowercase_ = false;
  bool remove_punctuation_ = false;
  std::optional<std::string> unicode_;
};

}  // namespace

void add_error_rate_metrics(Registry<Metric>& all) {
  all.add<ErrorRateMetric>("wer", "All items' word errors over all their targets' words.", true);
  all.add<ErrorRateMetric>("cer", "All items' character errors over all their targets' characters.",
                           false);
}

}  // namespace lockstep
