#include "supervisor/launch_commands.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <sstream>

#include "core/error.h"
#include "core/host.h"

namespace lockstep::supervisor {
namespace {

namespace fs = std::filesystem;

int64_t slurm_count(const char* name) {
  return std::max<int64_t>(parse_integer(variable(name)).value_or(1), 1);
}

// Only the mpirun beside the program's own MPI library can connect its ranks.
std::string find_mpirun(const std::string& program) {
  Words candidates = {variable("LOCKSTEP_MPIRUN")};
  if (candidates[0].empty()) {
    std::istringstream libraries(output_of({"ldd", fs::canonical(program)}));
    for (std::string line; std::getline(libraries, line);) {
      const size_t start = line.find(" => /");
      if (!line.starts_with("\tlibmpi.so") || start == std::string::npos) continue;
      const fs::path library = line.substr(start + 4, line.rfind(" (0x") - start - 4);
      candidates.push_back(library.parent_path() / "../bin/mpirun");
    }
    fs::path environments = variable("LOCKSTEP_ENVS");
    if (environments.empty()) environments = fs::path(own_program()).parent_path() / "../../.envs";
    candidates.insert(candidates.end(), {environments / "cpu/bin/mpirun", "mpirun"});
  }
  for (const std::string& candidate : candidates) {
    if (const std::optional<std::string> found = find_program(candidate)) return *found;
  }
  fail_input("cannot find mpirun; run launch/setup, or set LOCKSTEP_MPIRUN");
}

Words mpirun_words(const std::string& program, const Words& own) {
  Words words = {find_mpirun(program), "--allow-run-as-root", "--oversubscribe"};
  words.insert(words.end(), own.begin(), own.end());
  // mpirun's own binding gives a rank one core, loader threads and all, and every job the same
  // cores.
  if (std::ranges::none_of(own, [](auto& it) { return it.find("-bind-to") != std::string::npos; }))
    words.insert(words.end(), {"--bind-to", "none"});
  // Open MPI 5 holds an unfinished line of stdout, and joins it to the rank's next line of stderr.
  const auto shapes_output = [](const std::string& it) {
    return it.find("-output") != std::string::npos;
  };
  if (std::ranges::none_of(own, shapes_output) &&
      output_of({words[0], "--version"}).find(") 5.") != std::string::npos)
    words.insert(words.end(), {"--output", ":raw"});
  return words;
}

Words srun_words(const Words& own) {
  if (!find_program("srun")) fail_input("cannot find srun; use --launcher mpirun");
  // Ranks agree on their exit code. Killing the slower ones at once would make it 137.
  Words words = {"srun", "--mpi=pmix", "--kill-on-bad-exit=0", "--wait=30", "--no-kill"};
  if (const std::string cores = variable("SLURM_CPUS_PER_TASK"); !cores.empty())
    words.push_back("--cpus-per-task=" + cores);
  words.insert(words.end(), own.begin(), own.end());
  return words;
}

int64_t count_gpus() {
  const bool is_set = std::getenv("CUDA_VISIBLE_DEVICES") != nullptr;
  if (!is_set && !find_program("nvidia-smi")) return 0;
  std::istringstream list(is_set ? variable("CUDA_VISIBLE_DEVICES")
                                 : output_of({"nvidia-smi", "-L"}));
  int64_t count = 0;
  for (std::string entry; std::getline(list, entry, is_set ? ',' : '\n');) {
    if (is_set ? !entry.empty() && entry[0] != '-' : entry.starts_with("GPU")) ++count;
  }
  return count;
}

std::vector<Host> slurm_hosts(std::optional<int64_t> ranks, int64_t spares) {
  const Words names = split_words(output_of({"scontrol", "show", "hostnames"}));
  const std::vector<int64_t> tasks = parse_tasks_per_node(variable("SLURM_TASKS_PER_NODE"));
  // Where a job asked for no tasks, Slurm gives its cores there.
  const bool has_tasks =
      tasks.size() == names.size() && (!ranks || slurm_count("SLURM_NTASKS") > 1);
  const int64_t working = std::max<int64_t>(std::ssize(names) - spares, 1);
  std::vector<Host> hosts;
  for (size_t i = 0; i < names.size(); ++i)
    hosts.push_back({names[i], has_tasks ? tasks[i] : (ranks.value_or(1) + working - 1) / working});
  return hosts;
}

bool names_hosts(const std::string& option) {
  const size_t start = option.find_first_not_of('-');
  if (start == 0 || start == std::string::npos) return false;
  const std::string name = option.substr(start, option.find('=') - start);
  const Words names = {"H",           "host",     "hostfile", "default-hostfile",
                       "machinefile", "nodelist", "exclude",  "w"};
  return std::ranges::count(names, name) > 0;
}

}  // namespace

LaunchCommands::LaunchCommands(const Options& options) : options_(options), ranks_(options.ranks) {
  const Words own = split_words(
      variable(options.uses_srun ? "LOCKSTEP_SRUN_OPTIONS" : "LOCKSTEP_MPIRUN_OPTIONS"));
  launcher_ = options.uses_srun ? srun_words(own) : mpirun_words(options.program, own);
  const int64_t nodes = slurm_count("SLURM_JOB_NUM_NODES");
  if (!ranks_ && options.hostfile.empty() && slurm_count("SLURM_NTASKS") == 1)
    ranks_ = std::max<int64_t>(count_gpus(), 1) * std::max<int64_t>(nodes - options.spares, 1);

  if (std::ranges::any_of(own, names_hosts)) return;
  if (!options.hostfile.empty()) {
    std::ifstream file(options.hostfile);
    hosts_ = parse_hostfile({std::istreambuf_iterator<char>(file), {}});
    for (Host& host : hosts_) {
      if (host.name == "localhost") host.own_name = host_name();
    }
  } else if (nodes > 1) {
    hosts_ = slurm_hosts(ranks_, options.spares);
  } else {
    const std::string node = variable("SLURM_JOB_NODELIST");
    hosts_ = {{.name = node.empty() ? host_name() : node, .own_name = host_name()}};
    is_on_this_host_ = true;
  }
}

Command LaunchCommands::command(const Placement& placement, const Words& arguments, bool overlaps) {
  Command command = {launcher_};
  const auto add = [&](const Words& words) {
    command.words.insert(command.words.end(), words.begin(), words.end());
  };
  const auto set_default = [&](const char* name, const char* value) {
    if (variable(name).empty()) command.variables.emplace_back(name, value);
  };
  // UCX would spend 0.4 s of every start on memory hooks, which only a fabric needs.
  if (is_on_this_host_) set_default("UCX_MEM_EVENTS", "no");
  // Slurm offers munge, and a PMIx built without it complains on every rank before going on.
  if (options_.uses_srun) set_default("PMIX_MCA_psec", "^munge");
  if (overlaps && !variable("SLURM_JOB_ID").empty()) set_default("SLURM_OVERLAP", "1");

  if (placement.ranks) add({"-n", std::to_string(*placement.ranks)});
  if (!options_.hostfile.empty()) {
    add({"--hostfile", placement.hosts.empty() ? options_.hostfile : hostfile_of(placement.hosts)});
  } else if (!placement.hosts.empty()) {
    Words names;
    std::vector<int64_t> slots;
    for (const Host& host : placement.hosts) {
      if (std::ssize(names) == placement.ranks) break;  // srun refuses a node that has no task.
      names.push_back(host.name);
      slots.push_back(host.slots);
    }
    const std::string list = fmt::format("{}", fmt::join(names, ","));
    const std::string count = std::to_string(names.size());
    if (options_.uses_srun) add({"--nodes=" + count, "--nodelist=" + list});
    // mpirun takes the allocation from these, and would start a daemon on each of its nodes.
    command.variables.insert(command.variables.end(),
                             {{"SLURM_NODELIST", list},
                              {"SLURM_JOB_NODELIST", list},
                              {"SLURM_NNODES", count},
                              {"SLURM_JOB_NUM_NODES", count},
                              {"SLURM_TASKS_PER_NODE", fmt::format("{}", fmt::join(slots, ","))}});
  }
  add({self_});
  add(arguments);
  return command;
}

Command LaunchCommands::probe(const Host& host, const Words& arguments) {
  Command command = this->command({1, {host}}, arguments, /*overlaps=*/true);
  if (options_.uses_srun || !options_.hostfile.empty() || is_on_this_host_) return command;
  // mpirun takes an allocation of one node to mean its own, which would answer for any other.
  command.words = {"srun", "--mpi=none", "--nodes=1", "--ntasks=1", "--nodelist=" + host.name,
                   self_};
  command.words.insert(command.words.end(), arguments.begin(), arguments.end());
  return command;
}

// The file has no name, so that not even a killed supervisor leaves it behind.
std::string LaunchCommands::hostfile_of(const std::vector<Host>& hosts) {
  std::string text;
  for (const Host& host : hosts) text += host.lines;
  if (!hostfiles_.contains(text)) {
    std::string name = fs::temp_directory_path() / "lockstep-hosts-XXXXXX";
    Descriptor file(::mkostemp(name.data(), O_CLOEXEC));
    if (file.number() < 0 || ::unlink(name.c_str()) != 0 ||
        ::write(file.number(), text.data(), text.size()) != std::ssize(text)) {
      fail("cannot write a hostfile in {}; set TMPDIR to another folder",
           fs::temp_directory_path().string());
    }
    hostfiles_[text] = std::move(file);
  }
  return fmt::format("/proc/{}/fd/{}", ::getpid(), hostfiles_[text].number());
}

}  // namespace lockstep::supervisor
