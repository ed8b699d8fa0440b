#pragma once

#include <optional>
#include <string>
#include <vector>

#include "config/options.h"

namespace lockstep {

/// The options that name a piece of the user's Python. Reading them runs nothing.
struct Code {
  std::string reference;  ///< MODULE:NAME or FILE.py:NAME.
  fs::path folder;        ///< Where the file, or the module, is sought first.
  std::optional<Node> arguments;

  /// Declares `key` for the reference, which it returns, and `args` and `code_folder`.
  Option& declare(Options& options, const std::string& key, const std::string& doc);
  /// Blames `key` for a reference that is malformed.
  void validate(const std::string& key) const;
  /// Returns the inline TOML table that python/lockstep/bridge/code.py reads.
  std::string text() const;
};

/// Declares the option `code_folder`.
void declare_code_folder(Options& options, fs::path& folder);

/// Gives each table of an untyped recipe that names code the `code_folder` of the file that does.
void locate_code(Node& tree);

/// One place where a recipe names code.
struct CodeUse {
  std::string where;  ///< "file:line", to start a message.
  std::string key;    ///< "factory", "function", "transform" or "validation_transform".
  Code code;
};

/// Lists the code that a recipe's tree names. A module that a script gives has no reference.
std::vector<CodeUse> code_uses(Node tree);

}  // namespace lockstep
