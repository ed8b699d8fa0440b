#include "comm/nccl/group.h"

#include <c10/core/StreamGuard.h>

#include <cstdlib>

#include "core/error.h"
#include "device/streams.h"

namespace lockstep {
namespace {

// Sets only those of NCCL's variables that the user has not set.
void choose_nccl_defaults(bool one_host) {
  // Otherwise the first bucket would make the connections, from within a backward pass.
  ::setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  // Since 2.29.2 NCCL turns grouped broadcasts into another collective, which we have not run.
  ::setenv("NCCL_ALLGATHERV_ENABLE", "0", 0);
  // NCCL's own control sockets then cannot be reached from the network.
  if (one_host) ::setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}

nccl::Type nccl_type_of(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return nccl::kFloat32;
  if (tensor.scalar_type() == at::kDouble) return nccl::kFloat64;
  if (tensor.scalar_type() == at::kBFloat16) return nccl::kBfloat16;
  fail("NCCL is never asked to add {}", c10::toString(tensor.scalar_type()));
}

class StreamRequest : public Request {
 public:
  explicit StreamRequest(c10::Stream stream) : done_(record_event(stream)) {}
  void wait() override { done_.block(current_stream(done_.device())); }

 private:
  c10::Event done_;
};

}  // namespace

NcclGroup::NcclGroup(Communicator& comm, Watchdog& watchdog, at::Device device)
    : watchdog_(watchdog),
      rank_(comm.rank()),
      stream_(side_stream(device, SideStream::kCollectives)),
      stream_handle_(native_handle(stream_)) {
  choose_nccl_defaults(comm.local_size() == comm.size());
  nccl::UniqueId id{};
  if (rank_ == 0) nccl::check(api_.unique_id(&id));
  id.bytes = comm.broadcast(id.bytes);
  const Watchdog::Waiting waiting(watchdog_);
  nccl::check(api_.init_rank(&comm_, comm.size(), id, rank_));
  monitor_.emplace(watchdog_, current_stream(device), [this] {
    nccl::Result error = nccl::kSuccess;
    nccl::check(api_.async_error(comm_, &error));
    if (error != nccl::kInProgress) nccl::check(error);
  });
}

NcclGroup::~NcclGroup() {
  monitor_.reset();  // No other thread may be in NCCL during an abort.
  if (comm_ != nullptr) api_.abort(comm_);
}

void NcclGroup::close() {
  monitor_.reset();
  api_.destroy(std::exchange(comm_, nullptr));  // The job's result stands, even if this fails.
}

std::unique_ptr<Request> NcclGroup::all_reduce(const std::vector<at::Tensor>& parts,
                                               const Reduction& reduction) {
  return on_own_stream([&] {
    // If the request is dropped, the allocator must not hand this memory out too soon.
    for (const at::Tensor& part : parts) part.record_stream(stream_);
    sum_on_device(parts, reduction, rank_, *this);
  });
}

void NcclGroup::broadcast(const std::vector<Owned>& tensors) {
  const auto calls = [&] {
    for (const auto& [tensor, owner] : tensors) {
      nccl::check(api_.broadcast(tensor.data_ptr(), tensor.data_ptr(), tensor.nbytes(),
                                 nccl::kUint8, owner, comm_, stream_handle_));
    }
  };
  on_own_stream([&] { launch(calls); })->wait();
}

std::unique_ptr<Request> NcclGroup::on_own_stream(const std::function<void()>& work) {
  record_event(current_stream(stream_.device())).block(stream_);
  const c10::StreamGuard guard(stream_);
  work();
  return std::make_unique<StreamRequest>(stream_);
}

void NcclGroup::launch(const std::function<void()>& calls) {
  c10::Event started = record_event(stream_);
  // The first transfer between two ranks connects them, and the host waits for that.
  const Watchdog::Waiting waiting(watchdog_);
  nccl::check(api_.group_start());
  calls();
  nccl::check(api_.group_end());
  monitor_->add_collective(std::move(started), record_event(stream_));
}

void NcclGroup::all_reduce(const at::Tensor& tensor) {
  launch([&] {
    nccl::check(api_.all_reduce(tensor.data_ptr(), tensor.data_ptr(), tensor.numel(),
                                nccl_type_of(tensor), nccl::kSum, comm_, stream_handle_));
  });
}

void NcclGroup::reduce_to_owners(const std::vector<Owned>& tensors) {
  launch([&] {
    for (const auto& [tensor, owner] : tensors) {
      nccl::check(api_.reduce(tensor.data_ptr(), tensor.data_ptr(), tensor.numel(),
                              nccl_type_of(tensor), nccl::kSum, owner, comm_, stream_handle_));
    }
  });
}

void NcclGroup::all_to_all(std::vector<at::Tensor> received, std::vector<at::Tensor> sent) {
  launch([&] {
    for (int peer = 0; peer < std::ssize(sent); ++peer) {
      if (const at::Tensor& from = sent[peer]; from.numel() > 0) {
        nccl::check(
            api_.send(from.data_ptr(), from.nbytes(), nccl::kUint8, peer, comm_, stream_handle_));
      }
      if (const at::Tensor& to = received[peer]; to.numel() > 0) {
        nccl::check(
            api_.receive(to.data_ptr(), to.nbytes(), nccl::kUint8, peer, comm_, stream_handle_));
      }
    }
  });
}

void NcclGroup::all_gather(at::Tensor all, at::Tensor mine) {
  launch([&] {
    nccl::check(api_.all_gather(mine.data_ptr(), all.data_ptr(), mine.nbytes(), nccl::kUint8, comm_,
                                stream_handle_));
  });
}

}  // namespace lockstep
