#include "cli/completion.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

namespace lockstep {
namespace {

using Words = std::vector<std::string>;

// An argument, as a shell sees it.
struct ShellArgument {
  std::string name;
  std::string help;
  bool takes_value = true;
  bool takes_files = false;
  bool repeats = false;
  Words words = {};

  bool is_option() const { return name.starts_with('-'); }
};

// A command, such as {"pack", "audio"}. The program itself has an empty path.
struct ShellCommand {
  Words path;
  std::vector<ShellArgument> slots;
  const std::vector<Command>* commands;
};

struct ShellProgram {
  std::string program;
  std::string function;                 // The start of every name that the script defines.
  std::vector<ShellArgument> launcher;  // What lockstep-run takes before the command.
  std::vector<ShellCommand> levels;

  std::string programs() const { return launcher.empty() ? program : program + " lockstep-run"; }
};

// Only such words go into a script unquoted. Others may come from the names of files.
bool is_plain_word(const std::string& word) {
  return std::ranges::all_of(word, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  });
}

std::string escape_each(std::string_view text, std::string_view special) {
  std::string out;
  for (const char c : text) {
    if (special.find(c) != std::string_view::npos) out += '\\';
    out += c;
  }
  return out;
}

ShellArgument shell_argument(const Argument& argument, const Suggestions& suggestions) {
  const Argument::Target& target = argument.target;
  ShellArgument slot{.name = argument.name,
                     .help = argument.help,
                     .takes_value = !std::holds_alternative<bool*>(target),
                     .repeats = std::holds_alternative<Words*>(target),
                     .words = argument.choices};
  if (const auto found = suggestions.find(argument.name); found != suggestions.end())
    slot.words = found->second;
  std::erase_if(slot.words, [](const std::string& word) { return !is_plain_word(word); });
  slot.takes_files = std::holds_alternative<std::filesystem::path*>(target) || slot.repeats ||
                     (std::holds_alternative<std::string*>(target) && slot.words.empty());
  return slot;
}

void add_levels(const Command& command, const Words& path, const Suggestions& suggestions,
                std::vector<ShellCommand>& levels) {
  ShellCommand level{path, {{"--help", "Shows what it takes.", false}}, &command.subcommands};
  if (path.empty()) level.slots.push_back({"--version", "Shows the version.", false});
  for (const Argument& argument : command.arguments)
    level.slots.push_back(shell_argument(argument, suggestions));
  levels.push_back(std::move(level));
  for (const Command& inner : command.subcommands) {
    Words inner_path = path;
    inner_path.push_back(inner.name);
    add_levels(inner, inner_path, suggestions, levels);
  }
}

constexpr std::string_view kBashScript = R"({function}_level() {{
  case $1 in
{levels}  esac
}}

{function}_value() {{
  case $1 in
{values}  esac
}}

{function}() {{
  local path='' commands='' flags='' options='' words='' files='' slot='' position=0 i word
  local current=${{COMP_WORDS[COMP_CWORD]}} found=()
  {function}_level ''
{launcher}  for ((i = 1; i < COMP_CWORD; i++)); do
    word=${{COMP_WORDS[i]}}
    if [[ $word == [=:@] ]]; then # Bash splits a word at these.
      slot=''
      [[ " $options " != *" ${{COMP_WORDS[i - 1]}} "* ]] || slot=${{COMP_WORDS[i - 1]}}
      slot=${{slot:-rest}}
    elif [[ -n $slot ]]; then
      slot=''
    elif [[ " $options " == *" $word "* ]]; then
      slot=$word
    elif [[ " $commands " == *" $word "* ]]; then
      path+=" $word"
      {function}_level "$path"
    elif [[ $word != -* ]]; then
      position=$((position + 1))
    fi
  done
  [[ $current != = ]] || current='' slot=${{slot:-rest}}
  if [[ $slot == rest ]]; then
    files=yes
  elif [[ -z $slot && $current == -* ]]; then
    words="$flags $options"
  elif [[ -z $slot && -n $commands ]]; then
    words=$commands
  else
    {function}_value "$path ${{slot:-$position}}"
  fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
  [[ -n $files ]] || return 0
  # With no word to offer, readline completes the names of files by itself.
  compopt -o default -o filenames 2>/dev/null
  ((${{#COMPREPLY[@]}})) && mapfile -t found < <(compgen -f -- "$current")
  COMPREPLY+=("${{found[@]}}")
}}
complete -F {function} {programs}
)";

std::string bash_script(const ShellProgram& outline) {
  std::string levels;
  std::string values;
  const auto add_value = [&](const std::string& key, const ShellArgument& slot) {
    if (slot.words.empty() && !slot.takes_files) return;
    values += fmt::format("    '{}') words='{}' files={} ;;\n", key, fmt::join(slot.words, " "),
                          slot.takes_files ? "yes" : "''");
  };
  for (const ShellCommand& level : outline.levels) {
    std::string path;
    for (const std::string& word : level.path) path += ' ' + word;
    Words commands;
    Words flags;
    Words options;
    int position = 0;
    for (const Command& command : *level.commands) commands.push_back(command.name);
    for (const ShellArgument& slot : level.slots) {
      if (slot.is_option()) (slot.takes_value ? options : flags).push_back(slot.name);
      add_value(path + ' ' + (slot.is_option() ? slot.name : std::to_string(position++)), slot);
    }
    levels += fmt::format("    '{}') commands='{}' flags='{}' options='{}' ;;\n", path,
                          fmt::join(commands, " "), fmt::join(flags, " "), fmt::join(options, " "));
  }
  std::string launcher;
  for (const ShellArgument& slot : outline.launcher) {
    launcher += fmt::format("  [[ $1 != *lockstep-run ]] || options+=' {}'\n", slot.name);
    add_value(' ' + slot.name, slot);
  }
  return fmt::format(kBashScript, fmt::arg("function", outline.function),
                     fmt::arg("levels", levels), fmt::arg("values", values),
                     fmt::arg("launcher", launcher), fmt::arg("programs", outline.programs()));
}

std::string zsh_quoted(std::string_view text) {
  std::string out = "'";
  for (const char c : text) out += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return out + '\'';
}

// Returns one line of the list that zsh's _arguments takes.
std::string zsh_specification(const ShellArgument& slot) {
  std::string text;
  if (slot.is_option()) {
    text = fmt::format("{}{}{}[{}]", slot.repeats ? "*" : "", slot.name,
                       slot.takes_value && slot.name.starts_with("--") ? "=" : "",
                       escape_each(slot.help, "\\[]:"));
  }
  if (slot.takes_value) {
    text += fmt::format(":{}:{{compadd -- {}{}}}", slot.is_option() ? "value" : slot.name,
                        fmt::join(slot.words, " "),
                        slot.takes_files ? "; compset -P '*='; _files" : "");
  }
  return "    " + zsh_quoted(text) + '\n';
}

std::string zsh_script(const ShellProgram& outline) {
  std::string out = fmt::format("#compdef {}\n", outline.programs());
  for (const ShellCommand& level : outline.levels) {
    std::string function = outline.function;
    for (const std::string& word : level.path) function += '_' + word;
    out += fmt::format("\n{}() {{\n  local -a arguments=(\n", function);
    for (const ShellArgument& slot : level.slots) out += zsh_specification(slot);
    out += "  )\n";
    if (level.path.empty() && !outline.launcher.empty()) {
      out += "  [[ $service == lockstep-run ]] && arguments+=(\n";
      for (const ShellArgument& slot : outline.launcher) out += zsh_specification(slot);
      out += "  )\n";
    }
    if (level.commands->empty()) {
      out += "  _arguments $arguments\n}\n";
      continue;
    }
    out += "  local -a known=(\n";
    for (const Command& command : *level.commands)
      out += "    " + zsh_quoted(command.name + ':' + command.summary) + '\n';
    out += fmt::format(R"(  )
  local curcontext=$curcontext line state
  _arguments -C $arguments ':command:->command' '*::argument:->argument' && return
  case $state in
    command) _describe command known ;;
    argument) (($+functions[{0}_$words[1]])) && {0}_$words[1] ;;
  esac
}}
)",
                       function);
  }
  // The first branch serves a file on the fpath, and the second serves `source`.
  return out + fmt::format(
                   "\nif [[ $zsh_eval_context[-1] == loadautofunc ]]; then {0} \"$@\"; "
                   "else compdef {0} {1}; fi\n",
                   outline.function, outline.programs());
}

std::string fish_line(const std::string& program, const std::string& condition,
                      const std::string& what, const std::string& help) {
  return fmt::format("complete -c {} -n '{}' {} -d '{}'\n", program, condition, what,
                     escape_each(help, "\\'"));
}

std::string fish_slot(const ShellArgument& slot) {
  std::string text;
  if (slot.is_option()) {
    const size_t dashes = slot.name.find_first_not_of('-');
    text = fmt::format("-{} {} {}", dashes == 1 ? 's' : 'l', slot.name.substr(dashes),
                       slot.takes_value ? "-r " : "");
  }
  text += slot.takes_files ? "-F" : "-f";
  return slot.words.empty() ? text : fmt::format("{} -a '{}'", text, fmt::join(slot.words, " "));
}

constexpr std::string_view kFishScript =
    R"(# Whether the words so far, less options and their values, match the pattern.
function {function}_at --argument-names pattern
    set -l words
    set -l skip
    for word in (commandline -opc)[2..]
        if set -q skip[1]
            set skip
        else if contains -- $word {options}
            set skip yes
        else if not string match -q -- '-*' $word
            set -a words (string replace -a ' ' _ -- $word)
        end
    end
    string match -qr -- "^$pattern\$" "$words"
end

complete -c {program} -f
)";

std::string fish_script(const ShellProgram& outline) {
  std::string lines;
  Words options;
  const auto at = [&](const Words& path, const std::string& rest) {
    return fmt::format("{}_at \"{}{}\"", outline.function, fmt::join(path, " "), rest);
  };
  for (const ShellCommand& level : outline.levels) {
    for (const Command& command : *level.commands)
      lines +=
          fish_line(outline.program, at(level.path, ""), "-a " + command.name, command.summary);
    int position = 0;
    for (const ShellArgument& slot : level.slots) {
      const std::string rest = slot.is_option() ? (level.commands->empty() ? "( .*)?" : "")
                                                : fmt::format("( [^ ]+){{{}}}", position++);
      lines += fish_line(outline.program, at(level.path, rest), fish_slot(slot), slot.help);
      if (slot.is_option() && slot.takes_value) options.push_back(slot.name);
    }
  }
  if (!outline.launcher.empty()) lines += "complete -c lockstep-run --wraps lockstep\n";
  for (const ShellArgument& slot : outline.launcher) {
    lines += fish_line("lockstep-run", at({}, ""), fish_slot(slot), slot.help);
    options.push_back(slot.name);
  }
  std::ranges::sort(options);
  options.erase(std::ranges::unique(options).begin(), options.end());
  return fmt::format(kFishScript, fmt::arg("function", outline.function),
                     fmt::arg("options", fmt::format("{}", fmt::join(options, " "))),
                     fmt::arg("program", outline.program)) +
         lines;
}

}  // namespace

std::string completion_script(const std::string& shell, const std::string& program,
                              const std::vector<Command>& commands,
                              const Suggestions& suggestions) {
  if (!is_plain_word(program)) {
    fail_input("cannot complete a program named '{}'; name it with letters, digits, -, _ and .",
               program);
  }
  ShellProgram outline{.program = program, .function = '_' + program};
  if (program == "lockstep") {
    outline.launcher = {{"-n", "The number of ranks."},
                        {"--hostfile", "The hosts, in lines of NAME slots=RANKS.", true, true},
                        {"--program", "Runs this instead of lockstep.", true, true},
                        {"--restarts", "Restarts in a row with no new checkpoint."},
                        {"--spares", "The number of hosts to keep idle."},
                        {"--min-ranks", "The fewest ranks to restart on."},
                        {"--host-timeout", "Seconds of silence after which a host is lost."},
                        {"--launcher", "mpirun or srun."},
                        {"--outcome", "Lists the hosts that were left out.", true, true}};
  }
  const Command whole{.subcommands = commands};
  add_levels(whole, {}, suggestions, outline.levels);
  if (shell == "zsh") return zsh_script(outline);
  return shell == "fish" ? fish_script(outline) : bash_script(outline);
}

}  // namespace lockstep
