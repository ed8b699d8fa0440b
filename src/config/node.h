#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace lockstep {

/// What resuming a run does about an option whose value changed.
enum class OnResume : uint8_t {
  kInherit,  ///< The enclosing table decides; the top one says `kAccept`.
  kFree,     ///< The run takes the new value.
  kAccept,   ///< The run takes the new value only with --accept-changes.
  kRefuse,
};

/// Where a value was written.
struct Origin {
  std::string place;             ///< The place, such as "file.toml:12" or "--set run.batch=8".
  std::filesystem::path folder;  ///< The folder against which relative paths are resolved.
};

/// One value of a configuration tree. Tables keep the order in which their keys were written.
struct Node {
  struct Entry;
  using Array = std::vector<Node>;
  using Table = std::vector<Entry>;
  using Data = std::variant<Table, Array, bool, int64_t, double, std::string>;

  Node();  ///< An empty table.
  explicit Node(Data value, Origin where = {});

  template <class T>
  T* as() {
    return std::get_if<T>(&data);
  }
  template <class T>
  const T* as() const {
    return std::get_if<T>(&data);
  }

  /// Returns the key's value, or null if this is no table or lacks the key.
  Node* find(std::string_view key);
  const Node* find(std::string_view key) const;
  /// Adds or replaces a key of this table.
  Node& set(std::string_view key, Node value);
  void erase(std::string_view key);

  /// Returns the value in TOML's inline form, less the defaults that were filled in.
  std::string text() const;

  Data data;
  Origin origin;
  OnResume on_resume = OnResume::kInherit;
  bool is_default = false;  ///< Whether `Options` filled the value in, not the user.
};

struct Node::Entry {
  std::string key;
  Node value;
};

/// Parses a TOML document. `name` stands in messages and origins. Throws `InputError`.
Node parse_toml(std::string_view text, const std::string& name = "<text>",
                const std::filesystem::path& folder = {});

/// Returns a TOML document that `parse_toml` reads back as `table`, less its filled-in defaults.
std::string to_toml(const Node& table);

}  // namespace lockstep
