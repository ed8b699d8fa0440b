#include "supervisor/messages.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <optional>
#include <utility>

#include "supervisor/system.h"
#include "supervisor/warden.h"

namespace lockstep::supervisor {
namespace {

using Kind = Message::Kind;

constexpr std::string_view kStatusMark = "lockstep-status: ";
// Text is held back no longer than this, in case a line or a banner never ends.
constexpr size_t kLongestHeld = 1 << 16;
constexpr size_t kLongestBanner = 1 << 12;

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::optional<Message> parse_status(const std::string& text) {
  static const std::map<std::string, Kind> kinds = {
      {"run", Kind::kRun},         {"step", Kind::kStep},     {"blame", Kind::kBlame},
      {"suspect", Kind::kSuspect}, {"saving", Kind::kSaving}, {"ended", Kind::kEnded}};
  const size_t space = text.find(' ');
  const auto found = kinds.find(text.substr(0, space));
  if (space == std::string::npos || found == kinds.end()) return std::nullopt;
  const Kind kind = found->second;
  const std::string value = text.substr(space + 1);
  if (kind == Kind::kRun || kind == Kind::kBlame || kind == Kind::kSuspect) {
    return Message{kind, value};
  }
  char* end = nullptr;
  const double number = std::strtod(value.c_str(), &end);
  if (value.empty() || *end != '\0' || !(number >= 0)) return std::nullopt;
  return Message{kind, "", static_cast<int64_t>(std::ceil(std::min(number, 1e18)))};
}

std::optional<Message> parse_warden(const std::string& text) {
  static const std::map<std::string, Kind> kinds = {
      {"up", Kind::kUp}, {"exited", Kind::kExited}, {"killed", Kind::kKilled}};
  const Words words = split_words(text);
  if (words.size() != 4 || !kinds.contains(words[0])) return std::nullopt;
  const std::optional<int64_t> rank = parse_integer(words[1]);
  const std::optional<int64_t> number = parse_integer(words[2]);
  if (!rank || !number) return std::nullopt;
  return Message{kinds.at(words[0]), words[3], *number, *rank};
}

// srun's --label and mpirun's --tag-output put the rank before each line.
bool is_rank_label(std::string_view text) {
  return text.ends_with(": ") && (text.find_first_not_of(" 0123456789") == text.size() - 2 ||
                                  (text.starts_with('[') && text.ends_with("<stderr>: ")));
}

bool is_rule(std::string_view line) {
  return line.size() >= 70 && line.find_first_not_of('-') == std::string_view::npos;
}

bool is_complaint(std::string_view line) {
  if (contains(line, "oom")) return false;  // Only Slurm knows that a rank ran out of memory.
  return line.starts_with("srun: ") || line.starts_with("slurmstepd") ||
         (line.starts_with('[') && (contains(line, "] *** ") || contains(line, "] PMIX ERROR")));
}

std::string word_after(const std::string& text, std::string_view start, size_t from = 0) {
  const size_t place = text.find(start, from);
  if (place == std::string::npos) return "";
  const Words words = split_words(text.substr(place + start.size()));
  return words.empty() ? "" : words[0];
}

}  // namespace

MessageReader::Result MessageReader::read(std::string_view received) {
  std::string text(received);
  std::erase(text, '\0');  // mpirun leaves one after a banner.
  std::string_view bytes = text;
  Result result;
  for (size_t end = 0; (end = bytes.find('\n')) != std::string_view::npos;) {
    read_line(std::exchange(unfinished_line_, "").append(bytes.substr(0, end)), result);
    bytes.remove_prefix(end + 1);
  }
  unfinished_line_ += bytes;
  if (unfinished_line_.size() > kLongestHeld) {
    // The end stays, since a message may have begun there.
    const size_t size = unfinished_line_.size() - (kLongestHeld / 4);
    result.text += unfinished_line_.substr(0, size);
    unfinished_line_.erase(0, size);
  }
  return result;
}

MessageReader::Result MessageReader::finish() {
  Result result;
  if (!unfinished_line_.empty()) read_line(std::exchange(unfinished_line_, ""), result);
  result.text += std::exchange(banner_, "");
  return result;
}

void MessageReader::read_line(std::string line, Result& result) {
  // A message may follow a line that is not yet finished, such as a progress bar. But lockstep's
  // own errors and warnings only quote one.
  const bool quotes = line.starts_with("error: ") || line.starts_with("warning: ");
  std::optional<Message> message;
  size_t start = line.find(kWardenMark);
  if (start != std::string::npos) {
    message = parse_warden(line.substr(start + kWardenMark.size()));
  } else if (start = line.find(kStatusMark); start != std::string::npos && !quotes) {
    message = parse_status(line.substr(start + kStatusMark.size()));
  }
  if (message) {
    result.messages.push_back(*message);
    line.resize(start);
    if (!is_rank_label(line)) result.text += line;
    return;
  }
  if (line.starts_with("error:")) result.messages.push_back({Kind::kError});
  if (line.starts_with("srun: ") && contains(line, "Node failure on ")) {
    result.messages.push_back({Kind::kNodeFailed, word_after(line, "Node failure on ")});
    expect_complaints();
  }
  if (banner_.empty() && !is_rule(line)) {
    if (!expects_complaints_ || !is_complaint(line)) result.text += line + '\n';
    return;
  }
  const bool closes = !banner_.empty() && is_rule(line);
  banner_ += line + '\n';
  if (closes) read_banner(result);
  if (banner_.size() > kLongestBanner) result.text += std::exchange(banner_, "");
}

void MessageReader::read_banner(Result& result) {
  std::string text = banner_;
  std::ranges::replace(text, '\n', ' ');
  const std::optional<int64_t> signal = parse_integer(word_after(text, " exited on signal "));
  const std::optional<int64_t> rank = parse_integer(word_after(text, "process rank "));
  const size_t count = result.messages.size();
  if (signal && rank) {
    result.messages.push_back({Kind::kWardenKilled, word_after(text, " on node "), *signal, *rank});
  } else if (contains(text, "unexpectedly disconnected")) {
    result.messages.push_back({Kind::kPeerDropped, word_after(text, "Peer host:")});
  } else if (contains(text, "lost communication with a remote daemon")) {
    result.messages.push_back(
        {Kind::kDaemonLost, word_after(text, " on node ", text.find("Remote daemon:"))});
  } else if (contains(text, "srun returned non-zero")) {
    result.messages.push_back({Kind::kSrunEnded});
  } else if (!contains(text, "non-zero") &&
             !(expects_complaints_ &&
               (contains(text, "\"abort\"") || contains(text, "improperly")))) {
    result.text += banner_;
  }
  if (result.messages.size() > count) expect_complaints();
  banner_.clear();
}

}  // namespace lockstep::supervisor
