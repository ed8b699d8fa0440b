#include "standin/steps.h"

#include <ATen/record_function.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <fstream>
#include <map>
#include <mutex>

#include "standin/standin.h"
#include "standin/timeline.h"

namespace lockstep::standin {
namespace {

constexpr std::string_view kStepScope = "step ";

struct Steps {
  std::atomic<int64_t> begun = 0;
  std::atomic<int64_t> latest = 0;
  std::atomic<bool> under_way = false;
  std::mutex mutex;
  std::map<std::string, int64_t> operators;  // Since the last step began or ended.
};

Steps& steps() {
  static auto* const only = new Steps;
  return *only;
}

thread_local bool makes_the_steps = false;

// A step's operators are written with "step", and those before it with "before_step".
void write_report(std::string_view key) {
  const std::scoped_lock lock(steps().mutex);
  const std::map<std::string, int64_t> operators = std::exchange(steps().operators, {});
  const char* file = std::getenv("STANDIN_REPORT");
  if (file == nullptr || world_rank() != 0) return;
  std::ofstream(file, std::ios::app)
      << fmt::format("{{\"{}\": {}, \"operators\": {}}}\n", key, steps().latest.load(), operators);
}

std::unique_ptr<at::ObserverContext> enter_scope(const at::RecordFunction& scope) {
  const std::string name = scope.name();
  if (!name.starts_with(kStepScope)) return nullptr;
  steps().latest = std::stoll(name.substr(kStepScope.size()));
  ++steps().begun;
  write_report("before_step");
  steps().under_way = makes_the_steps = true;
  if (fault_is_due("hang-gpu")) hang_stream(0);
  return nullptr;
}

void leave_scope(const at::RecordFunction& scope, at::ObserverContext* /*context*/) {
  if (!std::string_view(scope.name()).starts_with(kStepScope)) return;
  steps().under_way = false;
  write_report("step");
}

}  // namespace

void follow_steps() {
  at::addGlobalCallback(
      at::RecordFunctionCallback(enter_scope, leave_scope).scopes({at::RecordScope::USER_SCOPE}));
}

void count_operator(const std::string& name) {
  const std::scoped_lock lock(steps().mutex);
  ++steps().operators[name];
}

void forbid_wait_in_step(std::string_view what) {
  static const int64_t warm_up = setting("STANDIN_WARM_UP", 1);
  const bool in_backward = torch::autograd::get_current_graph_task_id() != -1;
  if (steps().under_way && steps().begun > warm_up && (makes_the_steps || in_backward)) {
    report_fault("host wait inside a step",
                 fmt::format("{} in step {}", what, steps().latest.load()));
  }
}

bool fault_is_due(std::string_view kind) {
  const char* fault = std::getenv("STANDIN_FAULT");
  const std::string prefix = fmt::format("{}:{}:", kind, world_rank());
  return fault != nullptr && std::string_view(fault).starts_with(prefix) &&
         steps().latest >= std::stoll(fault + prefix.size());
}

}  // namespace lockstep::standin
