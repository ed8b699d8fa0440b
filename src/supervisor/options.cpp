#include "supervisor/options.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <map>

#include "core/error.h"

namespace lockstep::supervisor {
namespace {

int64_t count_in(const std::string& text, int64_t least, const std::string& rule) {
  constexpr int64_t kMost = 1'000'000'000;
  const std::optional<int64_t> count = parse_integer(text);
  if (!count || *count < least || *count > kMost) fail_input("{}, not '{}'", rule, text);
  return *count;
}

using Setter = std::function<void(const std::string&)>;

std::map<std::string, Setter> setters_of(Options& options) {
  const auto count = [](auto& target, int64_t least, const std::string& rule) -> Setter {
    return
        [&target, least, rule](const std::string& text) { target = count_in(text, least, rule); };
  };
  return {{"-n", count(options.ranks, 1, "-n needs a positive number of ranks")},
          {"--restarts", count(options.restarts, 0, "--restarts needs a number from 0")},
          {"--spares", count(options.spares, 0, "--spares needs a number of hosts from 0")},
          {"--min-ranks", count(options.min_ranks, 1, "--min-ranks needs a positive number")},
          {"--host-timeout", count(options.host_timeout, 1,
                                   "--host-timeout needs a positive whole number of seconds")},
          {"--program", [&](const std::string& text) { options.program = text; }},
          {"--outcome", [&](const std::string& text) { options.outcome_file = text; }},
          {"--hostfile",
           [&](const std::string& text) {
             if (::access(text.c_str(), R_OK) != 0 || !std::filesystem::is_regular_file(text))
               fail_input("cannot read the hostfile '{}'", text);
             options.hostfile = text;
           }},
          {"--launcher", [&](const std::string& text) {
             if (text != "srun" && text != "mpirun")
               fail_input("--launcher must be srun or mpirun, not '{}'", text);
             options.uses_srun = text == "srun";
           }}};
}

}  // namespace

std::string usage(const std::string& name) {
  return fmt::format(R"(usage: {} [OPTIONS] ARGS...

Runs `lockstep ARGS...` on several ranks, and returns their exit code. When a rank or a host of a
training run fails, it starts the ranks again, on the hosts that still answer.

  -n RANKS          by default one a GPU, one a slot of the hostfile or Slurm job, or else 1
  --hostfile FILE   the hosts, in lines of "NAME slots=RANKS"
  --program PATH    runs this instead of lockstep
  --restarts N      gives up after N restarts in a row with no new checkpoint; 3 by default
  --spares N        keeps the last N hosts idle, to replace those that fail
  --min-ranks N     stops when the hosts that are left hold fewer ranks; 1 by default
  --host-timeout S  takes a host for lost after S seconds of silence; 20 by default
  --launcher NAME   mpirun, the default, or srun
  --outcome FILE    writes there which hosts were left out, and whether it gave up

Ctrl-C, TERM and USR1 ask a training run to save and stop; a second Ctrl-C kills it.
LOCKSTEP_MPIRUN names another mpirun, and LOCKSTEP_MPIRUN_OPTIONS gives it further options.
)",
                     name);
}

Options parse_options(const Words& words) {
  Options options;
  options.program = std::filesystem::path(own_program()).replace_filename("lockstep");
  const std::map<std::string, Setter> setters = setters_of(options);
  auto word = words.begin();
  for (; word != words.end(); ++word) {
    if (*word == "-h" || *word == "--help") return {.help = true};
    if (*word == "--copy-self") return {.copy_self = true};
    const size_t equals = word->starts_with("--") ? word->find('=') : std::string::npos;
    const auto setter = setters.find(word->substr(0, equals));
    if (setter == setters.end()) break;
    if (equals == std::string::npos && ++word == words.end())
      fail_input("{} needs a value", setter->first);
    setter->second(equals == std::string::npos ? *word : word->substr(equals + 1));
  }
  options.arguments.assign(word, words.end());
  if (std::ranges::count(options.arguments, ":") > 0) {
    fail_input("{} would run what follows a lone ':' as another program; write ./:",
               options.uses_srun ? "srun" : "mpirun");
  }
  if (options.uses_srun && !options.hostfile.empty())
    fail_input("srun takes its hosts from the Slurm job; leave out --hostfile");
  const std::optional<std::string> found = find_program(options.program);
  if (!found) fail_input("cannot run '{}'; launch/setup builds lockstep", options.program);
  options.program = *found;
  return options;
}

}  // namespace lockstep::supervisor
