#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "comm/device_sum.h"
#include "comm/nccl/api.h"
#include "comm/nccl/device_monitor.h"

namespace lockstep {

/// The ranks' GPUs, joined by NCCL. Collectives run on a stream of their own, so the backward pass
/// goes on beside them and the host never waits. The watchdog covers them and the device.
class NcclGroup : private DeviceCollectives {
 public:
  /// Collective. `device` must be the calling thread's current one, and `comm` sends NCCL's id.
  NcclGroup(Communicator& comm, Watchdog& watchdog, at::Device device);
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;
  /// Abandons whatever is under way, unless `close` was called.
  ~NcclGroup() override;

  /// Implements `Communicator::all_reduce`. It reads the parts after the current stream's work.
  std::unique_ptr<Request> all_reduce(const std::vector<at::Tensor>& parts,
                                      const Reduction& reduction);
  /// Collective. Each tensor takes its owner's bits, in the order of the current stream.
  void broadcast(const std::vector<Owned>& tensors);
  /// Collective. Destroys the NCCL communicator.
  void close();

 private:
  void all_reduce(const at::Tensor& tensor) override;
  void reduce_to_owners(const std::vector<Owned>& tensors) override;
  void all_to_all(std::vector<at::Tensor> received, std::vector<at::Tensor> sent) override;
  void all_gather(at::Tensor all, at::Tensor mine) override;

  /// Runs `work` with the collectives' stream as the current one, after the work queued so far.
  std::unique_ptr<Request> on_own_stream(const std::function<void()>& work);
  /// Makes one launch of the NCCL calls in `calls`, so that they run side by side.
  void launch(const std::function<void()>& calls);

  const nccl::Api& api_ = nccl::api();
  Watchdog& watchdog_;
  int rank_;
  c10::Stream stream_;
  void* stream_handle_;
  nccl::Comm* comm_ = nullptr;
  std::optional<DeviceMonitor> monitor_;
};

}  // namespace lockstep
