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

void mixed_devices(Communicator& comm, bool planted) {
  at::ones({2}, comm.device()).add(at::ones({2}, planted ? at::kCPU : comm.device()));
}

void host_access(Communicator& comm, bool planted) {
  const at::Tensor x = at::ones({2}, comm.device());
  fmt::print("{}\n", *(planted ? x : x.cpu()).const_data_ptr<float>());
}

void stream_race(Communicator& comm, bool planted) {
  const c10::Stream side = side_stream(comm.device(), SideStream::kUpload);
  const at::Tensor x = [&] {
    const c10::StreamGuard guard(side);
    return at::ones({2}, comm.device());
  }();
  if (!planted) record_event(side).block(current_stream(comm.device()));
  x.record_stream(current_stream(comm.device()));
  x.sum();
}

void early_free(Communicator& comm, bool planted) {
  const c10::Stream side = side_stream(comm.device(), SideStream::kDownload);
  const at::Tensor x = at::ones({2}, comm.device());
  record_event(current_stream(comm.device())).block(side);
  const c10::StreamGuard guard(side);
  x.sum();
  if (!planted) x.record_stream(side);
}

void host_wait(Communicator& comm, bool planted) {
  const at::Tensor x = at::ones({}, comm.device());
  for (int step = 1; step <= 2; ++step) {
    RECORD_USER_SCOPE(fmt::format("step {}", step));
    if (planted) x.item<float>();
  }
  x.item<float>();
}

void early_read(Communicator& comm, bool planted) {
  const at::Tensor host = at::zeros({2}, at::TensorOptions().pinned_memory(true));
  host.copy_(at::ones({2}, comm.device()), /*non_blocking=*/true);
  if (!planted) current_stream(comm.device()).synchronize();
  if (host.sum().item<float>() != 2) fail("the copy has not arrived");
}

std::unique_ptr<Request> add_up(Communicator& comm, const at::Tensor& x) {
  return comm.all_reduce({x}, {.plan = plan_sum(comm.size(), comm.size()), .ordered = false});
}

void unequal_counts(Communicator& comm, bool planted) {
  add_up(comm, at::ones({planted ? 2 + comm.rank() : 2}, comm.device()))->wait();
}

void unequal_types(Communicator& comm, bool planted) {
  const at::ScalarType type = planted && comm.rank() == 1 ? at::kDouble : at::kFloat;
  add_up(comm, at::ones({2}, at::device(comm.device()).dtype(type)))->wait();
}

void unequal_order(Communicator& comm, bool planted) {
  const at::Tensor x = at::ones({2}, comm.device());
  const bool swapped = planted && comm.rank() == 1;
  if (swapped) comm.broadcast_from_owners({x}, {0});
  add_up(comm, x)->wait();
  if (!swapped) comm.broadcast_from_owners({x}, {0});
}

void unawaited_sum(Communicator& comm, bool planted) {
  const at::Tensor x = at::ones({2}, comm.device());
  const std::unique_ptr<Request> request = add_up(comm, x);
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
  return static_cast<int>(run_on_ranks([&](Communicator& comm) {
    comm.use_device("cuda");
    faults.at(words.at(1))(comm, words.at(2) == "planted");
    return ExitCode::kFinished;
  }));
}
