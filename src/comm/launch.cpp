#include "comm/launch.h"

#include <algorithm>
#include <cstdio>
#include <numeric>

#include "comm/communicator.h"
#include "comm/device_choice.h"
#include "comm/mpi/world.h"
#include "comm/nccl/group.h"
#include "comm/packed_broadcast.h"
#include "core/host.h"
#include "core/log.h"
#include "core/status_lines.h"
#include "core/tensor/python.h"
#include "device/transfer.h"

namespace lockstep {
namespace {

class HostRequest : public Request {
 public:
  HostRequest(World& world, std::shared_ptr<HostSum> sum) : world_(world), sum_(std::move(sum)) {}
  void wait() override { world_.wait(*sum_); }

 private:
  World& world_;
  std::shared_ptr<HostSum> sum_;
};

// This communicator uses MPI for control messages and CPU tensors, and NCCL for GPU tensors.
class JobCommunicator : public Communicator {
 public:
  JobCommunicator(World& world, Watchdog& watchdog) : world_(world), watchdog_(watchdog) {}

  using Communicator::all_gather;

  int rank() const override { return world_.rank(); }
  int size() const override { return world_.size(); }
  int local_rank() const override { return world_.local_rank(); }
  int local_size() const override { return world_.local_size(); }
  const std::string& host() const override { return host_; }
  at::Device device() const override { return device_; }

  void use_device(const std::string& choice) override {
    device_ = select_device(*this, choice);
    if (!device_.is_cpu()) gpus_.emplace(*this, watchdog_, device_);
  }

  std::vector<std::string> all_gather(std::string_view bytes) override {
    return world_.exchange(Collective::kAllGather, bytes);
  }

  std::string broadcast(std::string bytes) override {
    if (rank() > 0) bytes.clear();
    return std::move(world_.exchange(Collective::kBroadcast, bytes)[0]);
  }

  void barrier() override { world_.exchange(Collective::kBarrier, {}); }

  std::unique_ptr<Request> all_reduce(std::vector<at::Tensor> parts,
                                      const Reduction& reduction) override {
    check_parts(parts, reduction);
    watchdog_.check();
    if (!parts[0].is_cpu()) return gpus_->all_reduce(parts, reduction);
    auto sum = std::make_shared<HostSum>();
    for (const at::Tensor& part : parts) {
      sum->parts.push_back(static_cast<std::byte*>(part.data_ptr()));
    }
    sum->bytes = parts[0].nbytes();
    sum->is_double = parts[0].scalar_type() == at::kDouble;
    sum->plan = reduction.plan;
    sum->divisor = reduction.divisor;
    sum->compress = reduction.compress && !sum->is_double;
    sum->gather = reduction.owned.empty();
    if (!sum->gather) sum->shard_offsets.push_back(0);
    for (const int64_t length : reduction.owned) {
      sum->shard_offsets.push_back(sum->shard_offsets.back() + length * parts[0].element_size());
    }
    sum->owner = std::make_shared<std::vector<at::Tensor>>(std::move(parts));
    world_.start(sum);
    return std::make_unique<HostRequest>(world_, std::move(sum));
  }

  void broadcast_from_owners(const std::vector<at::Tensor>& tensors,
                             const std::vector<int>& owners) override {
    check_owners(owners, tensors.size(), size());
    watchdog_.check();
    std::vector<Owned> on_host;
    std::vector<Owned> on_gpu;
    for (size_t i = 0; i < tensors.size(); ++i) {
      check_sendable(tensors[i], i, device_);
      (tensors[i].is_cpu() ? on_host : on_gpu).push_back({tensors[i], owners[i]});
    }
    if (size() == 1) return;
    packed_broadcast(on_gpu, rank(), packing_for(device_, size()),
                     [&](const std::vector<Owned>& messages) { gpus_->broadcast(messages); });
    send_over_mpi(on_host, size());
  }

  void gather_to_root(const std::vector<at::Tensor>& tensors,
                      const std::vector<int>& owners) override {
    check_owners(owners, tensors.size(), size());
    std::vector<Owned> moving;
    std::vector<uint64_t> digests(size());  // A hash of the sizes of each owner's tensors.
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (owners[i] == 0 || (rank() != 0 && rank() != owners[i])) continue;
      check_sendable(tensors[i], i, rank() == 0 ? at::Device(at::kCPU) : device_);
      moving.push_back({tensors[i], owners[i]});
      digests[owners[i]] = digests[owners[i]] * 1'000'003 + tensors[i].nbytes() + 1;
    }
    // Only the owner and rank 0 know a size, and if they differed a checkpoint would be wrong.
    const std::vector<uint64_t> theirs = all_gather(digests[rank()]);
    for (int owner = 1; owner < size() && rank() == 0; ++owner) {
      if (theirs[owner] == digests[owner]) continue;
      fail("rank {}'s tensors do not have the sizes that rank 0 expects", owner);
    }
    std::vector<at::Tensor> sources;
    for (const Owned& owned : moving) sources.push_back(owned.tensor);
    const Download download(std::move(sources));
    const std::vector<at::Tensor>& on_host = download.wait();
    for (size_t i = 0; i < moving.size(); ++i) moving[i].tensor = on_host[i];
    send_over_mpi(moving, 1);
  }

  void set_timeout(double seconds) override { watchdog_.set_timeout(seconds); }
  void set_activity(std::string activity) override { watchdog_.set_activity(std::move(activity)); }
  double seconds_waiting() const override { return world_.seconds_waiting(); }
  void set_grace(double seconds) override { watchdog_.set_grace(seconds); }
  std::optional<ExitCode> failure() const override { return watchdog_.failure(); }

  double time_exchange(int peer, int64_t bytes) override {
    using Clock = std::chrono::steady_clock;
    const auto size = static_cast<size_t>(bytes);
    const auto memory = std::make_shared<std::vector<std::byte>>(2 * size);
    // The first trade waits for the peer, and opens the connection's window.
    auto began = Clock::now();
    for (int trade = 0; trade < 2; ++trade) {
      began = Clock::now();
      world_.transfer(
          {{memory->data(), size, peer, true}, {memory->data() + size, size, peer, false}}, memory);
    }
    return std::chrono::duration<double>(Clock::now() - began).count();
  }

  void close() {
    if (gpus_) gpus_->close();
  }

 private:
  // Sends each tensor from its owner to the first `receivers` ranks.
  void send_over_mpi(const std::vector<Owned>& tensors, int receivers) {
    const auto exchange = [&](const std::vector<Owned>& messages) {
      std::vector<Transfer> transfers;
      for (const auto& [tensor, owner] : messages) {
        auto* data = static_cast<std::byte*>(tensor.data_ptr());
        if (owner != rank()) transfers.push_back({data, tensor.nbytes(), owner, false});
        for (int step = 1; step < size() && owner == rank(); ++step) {
          const int peer = (rank() + step) % size();
          if (peer < receivers) transfers.push_back({data, tensor.nbytes(), peer, true});
        }
      }
      world_.transfer(transfers, std::make_shared<std::vector<Owned>>(messages));
    };
    packed_broadcast(tensors, rank(), packing_for(at::kCPU, size()), exchange);
  }

  static void check_sendable(const at::Tensor& tensor, size_t index, at::Device device) {
    if (!tensor.defined() || !tensor.is_contiguous() ||
        !(tensor.is_cpu() || tensor.device() == device)) {
      fail("tensor {} cannot pass between ranks: it must be defined, contiguous and on {}{}", index,
           device.is_cpu() ? "" : "cpu or ", device.str());
    }
  }

  void check_parts(const std::vector<at::Tensor>& parts, const Reduction& reduction) const {
    const SumPlan& plan = reduction.plan;
    const auto fits = [&](const at::Tensor& part) {
      const at::ScalarType type = part.scalar_type();
      return (type == at::kFloat || type == at::kDouble) && type == parts[0].scalar_type() &&
             part.is_contiguous() && part.numel() == parts[0].numel() &&
             part.device() == parts[0].device() && (part.is_cpu() || part.device() == device_);
    };
    if (std::ssize(plan.first_part) != size() + 1 || std::ssize(parts) != plan.parts_of(rank()) ||
        !std::ranges::all_of(parts, fits)) {
      fail("an all-reduce needs as many parts as its plan says, alike, contiguous and float");
    }
    if (reduction.ordered ? reduction.compress : plan.parts() != size()) {
      fail("an unordered all-reduce has one part a rank, and no other can be compressed");
    }
    const std::vector<int64_t>& owned = reduction.owned;
    if (!owned.empty() && (std::ssize(owned) != size() || std::ranges::min(owned) < 0 ||
                           std::reduce(owned.begin(), owned.end()) != parts[0].numel())) {
      fail("a reduce-scatter needs one shard a rank, and together they must cover a part");
    }
  }

  World& world_;
  Watchdog& watchdog_;
  std::string host_ = host_name();
  at::Device device_ = at::kCPU;
  std::optional<NcclGroup> gpus_;
};

// Processes that MPI has not joined would each train on everything, and write the same files.
void refuse_unconnected_processes(const World& world) {
  const Launcher launcher = find_launcher();
  if (launcher.processes <= world.size()) return;
  fail_input(
      "{} started {} processes, but MPI sees {}, so they would not work together; start them "
      "with launch/run (lockstep-run, once installed) or with `srun --mpi=pmix`",
      launcher.name, launcher.processes, world.size());
}

// Any failure outranks a request to go on, which outranks success.
ExitCode agree_on_code(World& world, ExitCode mine) {
  ExitCode code = ExitCode::kFinished;
  for (const auto& bytes : world.exchange(Collective::kFinish, std::string(1, char(mine)))) {
    const auto other = static_cast<ExitCode>(bytes[0]);
    if (other == ExitCode::kFinished) continue;
    if (code == ExitCode::kFinished || code == ExitCode::kContinue) code = other;
  }
  return code;
}

}  // namespace

ExitCode run_on_ranks(const std::function<ExitCode(Communicator&)>& body) {
  Watchdog watchdog;
  World world(watchdog);
  JobCommunicator comm(world, watchdog);
  log::set_quiet(world.rank() > 0);
  std::optional<ExitCode> code;
  try {
    refuse_unconnected_processes(world);
    const ExitCode mine = body(comm);
    // The launcher kills the other ranks as soon as one exits with any code but 0.
    std::fflush(stdout);
    code = agree_on_code(world, mine);
  } catch (const std::exception& error) {
    std::fflush(stdout);
    if (const Launcher launcher = find_launcher();
        launcher.processes > world.size() && launcher.index > 0) {
      // Unconnected processes cannot agree, so the first must report before an exit kills it.
      std::this_thread::sleep_for(std::chrono::seconds(2));
      code = ExitCode::kBadInput;
    } else {
      watchdog.fail(error);
    }
  }
  const bool failed = !code;
  if (failed) code = watchdog.await_others();
  if (world.rank() == 0) tell_supervisor("ended", std::to_string(static_cast<int>(*code)));
  watchdog.close(*code);
  if (!failed) comm.close();
  world.close(/*keep_mpi=*/python::is_connected() && (!failed || world.size() == 1));
  return *code;
}

}  // namespace lockstep
