#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/error.h"

namespace lockstep {
// Keeps this `Argument` apart from the pipeline's, whose destructor the linker would else choose.
inline namespace command_line {

/// One argument of a command. A name that starts with "--" is an option, and any other positional.
/// The target's present value is the default; a vector makes an option repeatable.
struct Argument {
  using Target =
      std::variant<bool*, int64_t*, double*, std::string*, std::filesystem::path*,
                   std::optional<int64_t>*, std::optional<double>*, std::vector<std::string>*>;
  std::string name;
  Target target;
  std::string help;
  bool required = false;
  std::vector<std::string> choices = {};
  std::string value_if_bare = {};  ///< If set, the option's value may be left out, and is this.
};

}  // namespace command_line

/// Returns the --set argument, which every command that reads a recipe takes.
inline Argument set_argument(std::vector<std::string>* overrides) {
  return {"--set", overrides, "Changes the recipe: dotted.key=value. May be repeated."};
}

/// A command as plain data, so that only one file pays for compiling the argument parser.
/// `run` owns what the targets point to, usually through a captured std::shared_ptr.
struct Command {
  std::string name;
  std::string summary;
  std::vector<Argument> arguments = {};
  std::function<ExitCode()> run = {};
  std::vector<Command> subcommands = {};
  /// If this says that the command would run Python and this process has none, the interpreter
  /// that LOCKSTEP_PYTHON names runs the same command line in place of this program.
  std::function<bool()> needs_python = {};
};

/// Returns the version, such as "0.1.0".
const char* program_version();

/// Returns the name by which this program was started, without its folder.
std::string program_name();

/// Returns every command, in the order of --help.
std::vector<Command> all_commands();

/// Parses the command line, runs the command that it names and reports any error.
int run_command_line(const std::vector<Command>& commands, int argc, const char* const* argv);

}  // namespace lockstep
