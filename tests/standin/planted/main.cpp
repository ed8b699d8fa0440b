// Faults that the stand-in must catch, for tests/e2e/test_standin.py.
//
//   standin_planted FAULT planted|cured
//
// Each differs from its cure by one line, so that the test shows what the stand-in objects to.

#include <ATen/ATen.h>
#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>

#include <map>

#include "comm/communicator.h"
#include "comm/launch.h"
#include "device/streams.h"

namespace lockstep {
namespace {

void mixed_devices(Communicator& world, bool planted) {
  at::ones({2}, world.device()).add(at::ones({2}, planted ? at::kCPU : world.device()));
}

void host_access(Communicator& world, bool planted) {
  const at::Tensor x = at::ones({2}, world.device());
  fmt::print("{}\n", *(planted ? x : x.cpu()).const_data_ptr<float>());
}

void stream_race(Communicator& world, bool planted) {
  const c10::Stream side = side_stream(world.device(), SideStream::kUpload);
  const at::Tensor x = [&] {
    const c10::StreamGuard guard(side);
    return at::ones({2}, world.device());
  }();
  if (!planted) record_event(side).block(current_stream(world.device()));
  x.record_stream(current_stream(world.device()));
  x.sum();
}

void early_free(Communicator& world, bool planted) {
  const c10::Stream side = side_stream(world.device(), SideStream::kDownload);
  const at::Tensor x = at::ones({2}, world.device());
  record_event(current_stream(world.device())).block(side);
  const c10::StreamGuard guard(side);
  x.sum();
  if (!planted) x.record_stream(side);
}

void host_wait(Communicator& world, bool planted) {
  const at::Tensor x = at::ones({}, world.device());
  for (int step = 1; step <= 2; ++step) {
    RECORD_USER_SCOPE(fmt::format("step {}", step));
    if (planted) x.item<float>();
  }
  x.item<float>();
}

void early_read(Communicator& world, bool planted) {
  const at::Tensor host = at::zeros({2}, at::TensorOptions().pinned_memory(true));
  host.copy_(at::ones({2}, world.device()), /*non_blocking=*/true);
  if (!planted) current_stream(world.device()).synchronize();
  if (host.sum().item<float>() != 2) fail("the copy has not arrived");
}

std::unique_ptr<Request> add_up(Communicator& world, const at::Tensor& x) {
  return world.all_reduce({x}, {.plan = plan_sum(world.size(), world.size()), .ordered = false});
}

void unequal_counts(Communicator& world, bool planted) {
  add_up(world, at::ones({planted ? 2 + world.rank() : 2}, world.device()))->wait();
}

void unequal_types(Communicator& world, bool planted) {
  const at::ScalarType type = planted && world.rank() == 1 ? at::kDouble : at::kFloat;
  add_up(world, at::ones({2}, at::device(world.device()).dtype(type)))->wait();
}

void unequal_order(Communicator& world, bool planted) {
  const at::Tensor x = at::ones({2}, world.device());
  const bool swapped = planted && world.rank() == 1;
  if (swapped) world.share({x}, {0});
  add_up(world, x)->wait();
  if (!swapped) world.share({x}, {0});
}

void unawaited_sum(Communicator& world, bool planted) {
  const at::Tensor x = at::ones({2}, world.device());
  const std::unique_ptr<Request> request = add_up(world, x);
  if (!planted) request->wait();
  x.sum();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  using namespace lockstep;
  const std::vector<std::string> words(argv, argv + argc);
  const std::map<std::string, void (*)(Communicator&, bool)> faults = {
      {"mixed-devices", mixed_devices},   {"host-access", host_access},
      {"stream-race", stream_race},       {"early-free", early_free},
      {"host-wait", host_wait},           {"early-read", early_read},
      {"unequal-counts", unequal_counts}, {"unequal-types", unequal_types},
      {"unequal-order", unequal_order},   {"unawaited-sum", unawaited_sum}};
  return static_cast<int>(run_on_ranks([&](Communicator& world) {
    world.use_device("cuda");
    faults.at(words.at(1))(world, words.at(2) == "planted");
    return ExitCode::kFinished;
  }));
}
