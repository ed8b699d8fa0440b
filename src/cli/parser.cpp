#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cerrno>

#include "cli/command.h"
#include "core/files.h"
#include "core/log.h"
#include "core/text.h"

namespace lockstep {
namespace {

void add_argument(CLI::App& app, const Argument& argument) {
  CLI::Option* option = std::visit(
      [&]<class T>(T* target) {
        if constexpr (std::is_same_v<T, bool>) {
          return app.add_flag(argument.name, *target, argument.help);
        } else if constexpr (std::is_same_v<T, std::filesystem::path>) {
          return app.add_option_function<std::string>(
              argument.name,
              [target, name = argument.name](const std::string& text) {
                // An unset shell variable gives empty text, which would pass for no argument.
                if (text.empty()) fail_input("{} is empty, but must be a path", name);
                *target = text;
              },
              argument.help);
        } else {
          return app.add_option(argument.name, *target, argument.help);
        }
      },
      argument.target);
  // Otherwise a repeatable option would swallow the positional arguments after it.
  if (argument.name.starts_with("--")) option->allow_extra_args(false);
  if (!argument.value_if_bare.empty()) option->expected(0, 1)->default_str(argument.value_if_bare);
  option->required(argument.required);
  if (!argument.choices.empty()) option->check(CLI::IsMember(argument.choices));
}

void add_commands(CLI::App& parent, const std::vector<Command>& commands, const Command*& chosen) {
  parent.require_subcommand(commands.empty() ? 0 : 1);
  for (const Command& command : commands) {
    CLI::App& app = *parent.add_subcommand(command.name, command.summary);
    for (const Argument& argument : command.arguments) add_argument(app, argument);
    if (command.run) app.callback([&chosen, &command] { chosen = &command; });
    add_commands(app, command.subcommands, chosen);
  }
}

// CLI11 says only that a command is required, whatever stood in its place.
void check_command_names(const std::vector<Command>& commands, int argc, const char* const* argv) {
  if (commands.empty() || (argc > 1 && argv[1][0] == '-')) return;
  std::vector<std::string> names;
  for (const Command& command : commands) {
    if (argc > 1 && command.name == argv[1]) {
      check_command_names(command.subcommands, argc - 1, argv + 1);
      return;
    }
    names.push_back(command.name);
  }
  if (argc < 2) fail_input("a command is missing; {}. --help says more", suggest("", names));
  fail_input("unknown command '{}'; {}", argv[1], suggest(argv[1], names));
}

// Every rank finds the same mistake in the command line, before MPI has started.
bool is_first_rank() {
  for (const char* name : {"PMIX_RANK", "OMPI_COMM_WORLD_RANK"}) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe)
    if (const char* rank = std::getenv(name)) return std::string_view(rank) == "0";
  }
  return true;
}

void hand_over_to_python(const Command& command, int argc, const char* const* argv) {
  const char* python = std::getenv("LOCKSTEP_PYTHON");  // NOLINT(concurrency-mt-unsafe)
  if (python == nullptr || !command.needs_python || !command.needs_python()) return;
  std::vector<const char*> words = {python, "-P", "-m", "lockstep.engine"};
  words.insert(words.end(), argv + 1, argv + argc);
  words.push_back(nullptr);
  ::execvp(python, const_cast<char* const*>(words.data()));
  fail_input("cannot run {}, which LOCKSTEP_PYTHON names: {}", python, system_error_text());
}

}  // namespace

const char* program_version() {
  return LOCKSTEP_VERSION;
}

std::string program_name() {
  return program_invocation_short_name;
}

int run_command_line(const std::vector<Command>& commands, int argc, const char* const* argv) {
  CLI::App app("Distributed training for audio and image models.", program_name());
  app.set_version_flag("--version", "lockstep " LOCKSTEP_VERSION);
  const Command* chosen = nullptr;
  add_commands(app, commands, chosen);
  try {
    check_command_names(commands, argc, argv);
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return is_first_rank() ? app.exit(request) : 0;
  } catch (const std::exception& error) {
    // A rank that failed first would have mpirun end rank 0 before it has said why.
    if (!is_first_rank()) return 0;
    log::write(log::Level::kError, error.what());
    return static_cast<int>(ExitCode::kBadInput);
  }
  try {
    hand_over_to_python(*chosen, argc, argv);
    return static_cast<int>(chosen->run());
  } catch (const std::exception& error) {
    log::write(log::Level::kError, message_of(error));
    return static_cast<int>(exit_code_of(error));
  }
}

}  // namespace lockstep
