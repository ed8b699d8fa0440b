#include "train/profile.h"

#include <ATen/DeviceAccelerator.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#include <cstdlib>

#include "core/error.h"
#include "core/log.h"
#include "run/checkpoints.h"

namespace lockstep {

ProfiledSteps ProfiledSteps::parse(const std::string& text, int64_t steps) {
  const size_t colon = text.find(':');
  const auto first = parse_step(std::string_view(text).substr(0, colon));
  const auto last = colon == std::string::npos ? first : parse_step(text.substr(colon + 1));
  if (!first || !last || *first < 1 || *last < *first) {
    fail_input("--profile takes the first and the last step, from 1, such as 10:12, not '{}'",
               text);
  }
  if (*first > steps) fail_input("--profile starts at step {}, but the run has {}", *first, steps);
  return {*first, *last};
}

Profile::Profile(ProfiledSteps steps, fs::path run, const Communicator& comm)
    : steps_(steps), run_(std::move(run)), comm_(comm) {}

Profile::~Profile() {
  if (recording_from_) torch::autograd::profiler::disableProfiler();
}

void Profile::between_steps(int64_t done) {
  if (done >= steps_.last) return finish(done);
  if (recording_from_ || done + 1 < steps_.first) return;
  namespace impl = torch::profiler::impl;
  // Kineto must log errors only, or every rank would announce each stage.
  ::setenv("KINETO_LOG_LEVEL", "4", 0);  // NOLINT(concurrency-mt-unsafe)
  const impl::ProfilerConfig config(impl::ProfilerState::KINETO, /*report_input_shapes=*/true);
  std::set activities = {impl::ActivityType::CPU};
  if (comm_.device().is_cuda()) activities.insert(impl::ActivityType::CUDA);
  torch::autograd::profiler::prepareProfiler(config, activities);
  torch::autograd::profiler::enableProfiler(config, activities);
  recording_from_ = done + 1;
}

void Profile::finish(int64_t done) {
  if (!recording_from_) return;
  const fs::path file =
      run_ / "profile" /
      fmt::format("steps-{}-{}-rank-{}.json", *recording_from_, done, comm_.rank());
  if (!comm_.device().is_cpu()) at::accelerator::synchronizeDevice(comm_.device().index());
  recording_from_.reset();
  const auto trace = torch::autograd::profiler::disableProfiler();
  std::error_code failed;
  fs::create_directories(file.parent_path(), failed);
  if (!failed) trace->save(file);
  if (failed || !fs::exists(file, failed)) {
    log::warning("cannot write the profile {}", file.string());
  } else {
    log::info("Wrote {}{}; https://ui.perfetto.dev opens it", file.string(),
              comm_.size() > 1 ? ", and one for each other rank" : "");
  }
}

}  // namespace lockstep
