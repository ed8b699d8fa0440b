#include <cmath>
#include <cstdlib>

#include "config/options.h"
#include "core/text.h"

namespace lockstep {

std::optional<Node> OptionType<bool>::show(const bool& value) {
  return Node(value);
}
void OptionType<bool>::read(Node& node, const Place& /*place*/, bool& value) {
  if (node.as<bool>() == nullptr) fail_type(node, "true or false");
  value = *node.as<bool>();
}

std::optional<Node> OptionType<int64_t>::show(const int64_t& value) {
  return Node(value);
}
void OptionType<int64_t>::read(Node& node, const Place& /*place*/, int64_t& value) {
  // People write 1e5 for a count.
  if (const auto* n = node.as<double>();
      n != nullptr && std::abs(*n) < 0x1p53 && *n == std::floor(*n)) {
    node.data = static_cast<int64_t>(*n);
  }
  if (node.as<int64_t>() == nullptr) fail_type(node, "a whole number");
  value = *node.as<int64_t>();
}

std::optional<Node> OptionType<double>::show(const double& value) {
  return Node(value);
}
void OptionType<double>::read(Node& node, const Place& /*place*/, double& value) {
  if (const auto* integer = node.as<int64_t>()) node.data = static_cast<double>(*integer);
  if (node.as<double>() == nullptr) fail_type(node, "a number");
  if (!std::isfinite(*node.as<double>())) fail_type(node, "a finite number");
  value = *node.as<double>();
}

std::optional<Node> OptionType<std::string>::show(const std::string& value) {
  return value.empty() ? std::nullopt : std::optional(Node(value));
}
void OptionType<std::string>::read(Node& node, const Place& /*place*/, std::string& value) {
  if (node.as<std::string>() == nullptr) fail_type(node, "a string");
  value = *node.as<std::string>();
}

std::optional<Node> OptionType<fs::path>::show(const fs::path& value) {
  return OptionType<std::string>::show(value.string());
}
void OptionType<fs::path>::read(Node& node, const Place& /*place*/, fs::path& value) {
  const auto* text = node.as<std::string>();
  if (text == nullptr || text->empty()) fail_type(node, "a path, in quotes");
  const char* home = std::getenv("HOME");  // NOLINT(concurrency-mt-unsafe)
  const fs::path path = text->starts_with("~/") && home != nullptr
                            ? fs::path(home) / text->substr(2)
                            : node.origin.folder / *text;
  std::error_code error;
  value = fs::weakly_canonical(fs::absolute(path), error);
  if (error) value = fs::absolute(path);
  node.data = value.string();
}

std::optional<Node> OptionType<Duration>::show(const Duration& value) {
  const bool minutes = std::fmod(value.seconds, 60) == 0;
  return Node(minutes ? fmt::format("{}m", value.seconds / 60) : fmt::format("{}s", value.seconds));
}
void OptionType<Duration>::read(Node& node, const Place& place, Duration& value) {
  if (const auto* text = node.as<std::string>()) {
    value.seconds = parse_duration(*text);
  } else {
    OptionType<double>::read(node, place, value.seconds);
  }
  if (value.seconds <= 0) fail_type(node, "longer than zero");
}

std::optional<Node> OptionType<Node>::show(const Node& /*value*/) {
  return std::nullopt;
}
void OptionType<Node>::read(Node& node, const Place& /*place*/, Node& value) {
  value = node;
}

}  // namespace lockstep
