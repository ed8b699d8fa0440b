#include <filesystem>
#include <fstream>
#include <iostream>

#include "core/error.h"
#include "supervisor/supervisor.h"
#include "supervisor/warden.h"

int main(int argc, char** argv) {
  using namespace lockstep::supervisor;
  const Words words(argv + 1, argv + argc);
  try {
    if (!words.empty() && words[0] == kWardenFlag)
      return run_warden({words.begin() + 1, words.end()});
    if (words.size() == 2 && words[0] == kProbeFlag) return run_probe(words[1]);
    const Options options = parse_options(words);
    if (options.copy_self)
      return std::cout << std::ifstream(own_program()).rdbuf() << std::flush ? 0 : 1;
    if (!options.help) return supervise(options);
    const std::string name = std::filesystem::path(argv[0]).filename();
    fmt::print("{}", usage(name == "run" ? "launch/run" : name));
    return 0;
  } catch (const std::exception& error) {
    write_error_stream(fmt::format("error: {}\n", without_controls(error.what())));
    const auto* own = dynamic_cast<const lockstep::Error*>(&error);
    return static_cast<int>(own != nullptr ? own->code() : lockstep::ExitCode::kFailed);
  }
}
