#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <memory>

#include "cli/command.h"
#include "core/log.h"
#include "core/text.h"
#include "loader/speed.h"
#include "run/own_files.h"
#include "store/inspection.h"
#include "tools/comparison.h"
#include "tools/summary.h"

namespace lockstep {
namespace {

struct InspectArguments {
  fs::path path;
  std::vector<std::string> other_runs;
  bool json = false;
  bool verify = false;
  std::string item;
  fs::path out;
  bool speed = false;
  std::vector<std::string> settings;
  std::optional<int64_t> batch;
  std::optional<int64_t> threads;
  std::optional<double> seconds;

  bool has_speed_options() const { return !settings.empty() || batch || threads || seconds; }
};

void report_speed(const InspectArguments& arguments) {
  SpeedTrial trial;
  trial.batch = arguments.batch.value_or(trial.batch);
  trial.threads = arguments.threads.value_or(trial.threads);
  trial.seconds = arguments.seconds.value_or(trial.seconds);
  if (trial.batch < 1 || trial.batch > 65'536 || trial.threads < 0 || trial.threads > 1024 ||
      !(trial.seconds > 0)) {
    fail_input(
        "--batch must be 1 to 65536, --threads 0 to 1024 and --seconds above 0, but they are {}, "
        "{} and {}",
        trial.batch, trial.threads, trial.seconds);
  }
  const LoaderSpeed speed =
      measure_speed({{"sample", table_from_settings(arguments.path, arguments.settings)}}, trial);
  const double rate = static_cast<double>(speed.samples) / speed.seconds;
  if (arguments.json) {
    std::cout << fmt::format(
        R"({{"samples_per_second": {}, "samples": {}, "seconds": {}, "cpu_seconds": {}, )"
        R"("peak_memory": {}}})"
        "\n",
        rate, speed.samples, speed.seconds, speed.cpu_seconds, speed.peak_memory);
    return;
  }
  std::cout << fmt::format("{}\n{} samples/s with --threads {}; {:.1f} microseconds of CPU each\n",
                           speed.data, format_count(static_cast<int64_t>(rate)), trial.threads,
                           1e6 * speed.cpu_seconds / static_cast<double>(speed.samples));
}

void inspect_store(const InspectArguments& arguments) {
  if (arguments.item.empty() != arguments.out.empty()) {
    fail_input("--item NAME and --out FILE go together");
  }
  if (arguments.has_speed_options() && !arguments.speed)
    fail_input("each of --batch, --threads, --seconds and --set goes with --speed");
  if (arguments.verify) {
    verify_store(arguments.path);
    log::info("every checksum of {} holds", arguments.path.string());
  }
  if (!arguments.item.empty()) {
    check_may_replace(arguments.out);
    write_file(arguments.out,
               mark_as_own(extract_item(Store(arguments.path), arguments.item, arguments.out)));
    log::info("wrote {}", arguments.out.string());
  }
  if (arguments.speed) {
    report_speed(arguments);
  } else if (arguments.item.empty() || arguments.json) {
    const Store store(arguments.path);
    std::cout << (arguments.json ? store_report_json(store) : store_report(store));
  }
}

TextStyle style_of_output() {
  TextStyle style;
  if (winsize size{}; ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0)
    style.columns = size.ws_col;
  // By name, since ssh passes on the terminal's locale whether or not this host has it installed.
  for (const char* variable : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    const char* locale = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
    if (locale == nullptr || *locale == '\0') continue;
    style.unicode = matches_any({"*UTF-8*", "*utf-8*", "*UTF8*", "*utf8*"}, locale);
    break;
  }
  return style;
}

void inspect_run(const InspectArguments& arguments) {
  if (!arguments.item.empty() || !arguments.out.empty() || arguments.speed ||
      arguments.has_speed_options()) {
    fail_input("{} is a run or a checkpoint, which takes only --json and --verify",
               arguments.path.string());
  }
  const TextStyle style = style_of_output();
  if (arguments.other_runs.empty()) {
    std::cout << summarize_run(arguments.path, arguments.json, arguments.verify, style);
    return;
  }
  std::vector<fs::path> runs = {arguments.path};
  runs.insert(runs.end(), arguments.other_runs.begin(), arguments.other_runs.end());
  const Comparison comparison = compare_runs(runs, arguments.verify);
  std::cout << (arguments.json ? comparison_json(comparison) : comparison_text(comparison, style));
  if (arguments.verify && !arguments.json) std::cout << "Every checksum matches.\n";
}

}  // namespace

Command inspect_command() {
  const auto arguments = std::make_shared<InspectArguments>();
  return {
      "inspect",
      "Summarises or verifies a store, a run or a checkpoint, or compares runs.",
      {{"path", &arguments->path, "A store, a run, RUN@best, RUN@STEP or a checkpoint", true},
       {"runs", &arguments->other_runs, "Further runs, to compare with the first"},
       {"--json", &arguments->json, "Print JSON"},
       {"--verify", &arguments->verify, "Check every checksum"},
       {"--item", &arguments->item, "The name of a store's item, to write to --out"},
       {"--out", &arguments->out, "A WAV, PNG or NPY file"},
       {"--speed", &arguments->speed, "Measure how fast the loader gives a store's samples"},
       {"--set", &arguments->settings, "For --speed: an option of a data table, such as crop=256"},
       {"--batch", &arguments->batch, "For --speed: the samples in a batch"},
       {"--threads", &arguments->threads, "For --speed: the loader's threads"},
       {"--seconds", &arguments->seconds, "For --speed: how long to measure"}},
      [arguments] {
        if (!arguments->other_runs.empty() || is_run_or_checkpoint(arguments->path)) {
          inspect_run(*arguments);
        } else {
          inspect_store(*arguments);
        }
        return ExitCode::kFinished;
      }};
}

}  // namespace lockstep
