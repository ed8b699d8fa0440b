#pragma once

// Typed options, declared once beside the code that uses them. Reading, unknown-key errors, the
// rules for resuming, `lockstep list` and the reference pages all come from the declaration:
//
//   struct Padding {
//     int64_t multiple = 1;
//     void declare(Options& o) { o.add("multiple", multiple, "Pads up to this.").at_least(1); }
//     void validate() const;  // Optional: rules that span options. Calls fail_option.
//   };
//
// A member may be bool, int64_t, double, std::string, fs::path, Duration, Node (kept raw), a struct
// with `declare`, a struct with `read` and `type_name` (see `OptionType`), a std::shared_ptr to a
// registered component (config/registry.h), or a std::optional, std::vector or std::map of those.

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "config/node.h"
#include "core/error.h"
#include "core/files.h"

namespace lockstep {

/// Collects mistakes, so that the user hears of all of them at once.
class Problems {
 public:
  void add(std::string message) { messages_.push_back(std::move(message)); }
  size_t count() const { return messages_.size(); }
  /// Throws one `InputError` that lists them.
  void throw_if_any() const;

 private:
  std::vector<std::string> messages_;
};

/// The dotted name of the value being read, and where its mistakes go.
struct Place {
  Problems& problems;
  std::string path;

  Place child(std::string_view key) const;
  /// Records "file:line: path: message".
  void report(const Node& node, std::string_view message) const;
  /// Runs `action`, and records an `InputError` from it against `node`.
  void guard(const Node& node, const std::function<void()>& action) const;
};

/// A broken rule that `validate` blames on one key, so that the message gets that key's line.
struct OptionError : InputError {
  OptionError(std::string option, const std::string& message)
      : InputError(message), key(std::move(option)) {}
  std::string key;
};

template <class... Args>
[[noreturn]] void fail_option(std::string key, fmt::format_string<Args...> text, Args&&... args) {
  throw OptionError(std::move(key), fmt::format(text, std::forward<Args>(args)...));
}

/// A length of time is written as "90s", "1h30m", "04:00:00" or a number of seconds.
struct Duration {
  double seconds = 0;
};

/// One declared option. Limits and choices apply to each element of a list.
struct Option {
  Option& required();
  Option& at_least(double bound);
  Option& above(double bound);
  Option& at_most(double bound);
  Option& below(double bound);
  Option& one_of(std::vector<std::string> names);
  Option& on_resume(OnResume rule);

  /// Returns the limits and choices in words; empty if there are none.
  std::string rule() const;
  /// Throws `InputError` if `value` breaks them.
  void check(const Node& value) const;

  struct Bound {
    double value;
    bool included;
  };
  std::string key;
  std::string doc;
  std::string type;
  std::optional<Node> default_value;
  bool is_required = false;
  std::optional<Bound> lower;
  std::optional<Bound> upper;
  std::vector<std::string> choices;
  OnResume resume_rule = OnResume::kInherit;
  std::function<void(Node&, const Place&)> read;
  /// The options of a nested table; null for other types.
  std::deque<Option> (*nested)() = nullptr;
};

/// How one C++ type is read. By default the type says so itself:
///   static std::string type_name();
///   void read(Node& node, const Place& place);  // Throws InputError, without naming the place.
///   std::optional<Node> show() const;           // Optional: how its default is written.
template <class T>
struct OptionType {
  static std::string name() { return T::type_name(); }
  static void read(Node& node, const Place& place, T& value) { value.read(node, place); }
  static std::optional<Node> show(const T& value) {
    if constexpr (requires { value.show(); }) return value.show();
    return std::nullopt;
  }
};

class Options;

/// Returns the options that a default-made `T` declares. They document it, and cannot be read.
template <class T>
std::deque<Option> describe_options();

/// The options of one table. It refers to the declared members, so it must not outlive them.
class Options {
 public:
  /// The member's present value is the default.
  template <class T>
  Option& add(std::string key, T& member, std::string doc) {
    Option& option = add_untyped(std::move(key), std::move(doc), OptionType<T>::name());
    option.default_value = OptionType<T>::show(member);
    option.read = [&member](Node& node, const Place& place) {
      OptionType<T>::read(node, place, member);
    };
    if constexpr (requires { OptionType<T>::nested(); }) option.nested = &OptionType<T>::nested;
    return option;
  }

  /// Fills the members from `table`, then calls `validate` if nothing was wrong. Leaves `table`
  /// resolved: paths absolute, defaults filled in, and each value marked with its `OnResume`.
  void read(Node& table, const Place& place, const std::function<void()>& validate = {}) const;

  const std::deque<Option>& all() const { return options_; }

 private:
  Option& add_untyped(std::string key, std::string doc, std::string type);
  std::deque<Option> options_;
};

template <class T>
std::deque<Option> describe_options() {
  T value{};
  Options options;
  value.declare(options);
  return options.all();
}

/// Reads one value of any option type, recording its mistakes.
template <class T>
void read_option(Node& node, const Place& place, T& value) {
  place.guard(node, [&] { OptionType<T>::read(node, place, value); });
}

/// Reads a TOML document as one value, and throws its mistakes: `from_toml<Padding>("multiple=4")`.
template <class T>
T from_toml(std::string_view text) {
  Node node = parse_toml(text);
  Problems problems;
  T value{};
  read_option(node, Place{problems, ""}, value);
  problems.throw_if_any();
  return value;
}

/// Throws "must be `expected`, but is ...".
[[noreturn]] void fail_type(const Node& node, std::string_view expected);

/// Names a list's element by its `name`, first `out`, `key` or `type`, or else by its index.
std::string element_name(const Node& element, size_t index);

}  // namespace lockstep

#include "config/option_types.h"  // IWYU pragma: export
