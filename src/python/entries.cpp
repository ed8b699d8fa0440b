#include "python/entries.h"

#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <set>

#include "cli/command.h"
#include "comm/communicator.h"
#include "comm/launch.h"
#include "comm/watchdog.h"
#include "core/log.h"
#include "engine/machine.h"
#include "python/pack.h"
#include "recipe/record.h"
#include "run/stop.h"
#include "tools/eval.h"
#include "train/train.h"

namespace lockstep::python {
namespace {

std::vector<std::string> strings_of(const Value& list) {
  std::vector<std::string> strings;
  for (const Value& item : list.list()) strings.push_back(item.string());
  return strings;
}

std::set<std::string> names_of_mpi_variables() {
  std::set<std::string> names;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("OMPI_") || text.starts_with("PMIX_"))
      names.emplace(text.substr(0, text.find('=')));
  }
  return names;
}

// Runs an entry, and leaves the process as a script expects to find it.
Value leaving_no_trace(Value (*entry)(const Values&), const Values& arguments) {
  const auto tidy = c10::make_scope_exit([before = names_of_mpi_variables()] {
    log::copy_to({});
    log::set_quiet(false);
    restore_process();
    // These would make a program that the script starts take itself for one of our ranks.
    for (const std::string& name : names_of_mpi_variables()) {
      if (!before.contains(name)) ::unsetenv(name.c_str());  // NOLINT(concurrency-mt-unsafe)
    }
  });
  return entry(arguments);
}

Value command_entry(const Values& arguments) {
  const std::vector<std::string> words = strings_of(arguments);
  std::vector<const char*> argv = {"lockstep"};
  for (const std::string& word : words) argv.push_back(word.c_str());
  const int code = run_command_line(all_commands(), static_cast<int>(argv.size()), argv.data());
  std::fflush(stdout);
  return int64_t{code};
}

// Describes the run's newest checkpoint, with the file of weights that each network delivers.
Value::Dict describe_outcome(const fs::path& run) {
  const std::optional<Checkpoint> checkpoint = peek_at_checkpoint(run);
  if (!checkpoint) return {};
  Value::Dict weights;
  for (const std::string& name : checkpoint->networks()) {
    weights.emplace_back(
        name, checkpoint->weights_file(name, delivers_average(*checkpoint, name)).string());
  }
  const std::map<std::string, double>& validation = checkpoint->progress.validation;
  return {{"checkpoint", checkpoint->folder.string()},
          {"step", checkpoint->progress.step},
          {"validation", Value::Dict(validation.begin(), validation.end())},
          {"weights", weights}};
}

// Returns the exit code. A lone rank throws its error, and several print theirs.
int64_t run_for_script(const std::function<ExitCode(Communicator&)>& work) {
  std::exception_ptr failure;
  const ExitCode code = run_on_ranks([&](Communicator& comm) {
    try {
      return work(comm);
    } catch (const JobEnded&) {
      throw;
    } catch (const std::exception& error) {
      if (launched_on_several_ranks()) throw;
      log::record("error: " + message_of(error));
      failure = std::current_exception();
      return exit_code_of(error);
    }
  });
  if (failure) std::rethrow_exception(failure);
  return static_cast<int64_t>(code);
}

// Returns the exit code and the outcome.
Value train_entry(const Values& given) {
  TrainRequest request{.recipe = given.at(0).string(),
                       .overrides = strings_of(given.at(2)),
                       .run = given.at(3).string(),
                       .from = given.at(4).string(),
                       .accept_changes = given.at(6).flag()};
  if (!given[1].is_none()) request.recipe_text = given[1].string();
  if (!given[5].is_none()) request.stop_at = given[5].integer();

  const StopScope signals;
  Value::Dict outcome;
  const int64_t code = run_for_script([&](Communicator& comm) {
    const ExitCode mine = train(request, comm);
    outcome = describe_outcome(request.run);
    outcome.emplace_back("rank", int64_t{comm.rank()});
    return mine;
  });
  return Values{code, outcome};
}

// Returns the exit code, the results as JSON, and their values, which JSON cannot always hold.
Value evaluate_entry(const Values& given) {
  EvalRequest request{.source = given.at(0).string(),
                      .overrides = strings_of(given.at(2)),
                      .data = strings_of(given.at(3)),
                      .predictions = given.at(4).string(),
                      .weights = {.ema = given.at(5).flag(), .raw = given.at(6).flag()}};
  if (!given[1].is_none()) request.recipe_text = given[1].string();
  if (!given.at(7).is_none()) request.resamples = given[7].integer();
  Evaluation found;
  const int64_t code = run_for_script([&](Communicator& comm) {
    found = evaluate(request, comm);
    return ExitCode::kFinished;
  });
  return Values{code, found.json, Value::Dict(found.values.begin(), found.values.end())};
}

}  // namespace

Value call_entry(const std::string& name, const Values& arguments) {
  if (name == "command") return command_entry(arguments);
  if (name == "train") return leaving_no_trace(train_entry, arguments);
  if (name == "evaluate") return leaving_no_trace(evaluate_entry, arguments);
  if (name == "pack") return leaving_no_trace(pack_entry, arguments);
  if (name == "warn") {
    log::warning("{}", arguments.at(0).string());
  } else if (name == "end") {
    end_mpi();
  } else {
    fail("the engine has no entry '{}'", name);
  }
  return {};
}

}  // namespace lockstep::python
