#pragma once

#include <ATen/ATen.h>

#include <cmath>

#include "comm/communicator.h"

namespace lockstep::testing {

/// Behaves as badly as a GPU's streams may: an all-reduce happens only when it is waited for, and
/// until then its parts hold NaN. Writing to them meanwhile is counted, as are the bytes launched.
class LateCommunicator : public Communicator {
 public:
  explicit LateCommunicator(Communicator& real) : real_(real) {}

  using Communicator::all_gather;
  using Communicator::broadcast;

  int rank() const override { return real_.rank(); }
  int size() const override { return real_.size(); }
  int local_rank() const override { return real_.local_rank(); }
  int local_size() const override { return real_.local_size(); }
  const std::string& host() const override { return real_.host(); }
  at::Device device() const override { return real_.device(); }
  void use_device(const std::string& choice) override { real_.use_device(choice); }
  std::vector<std::string> all_gather(std::string_view bytes) override {
    return real_.all_gather(bytes);
  }
  std::string broadcast(std::string bytes) override { return real_.broadcast(std::move(bytes)); }
  void barrier() override { real_.barrier(); }
  void broadcast_from_owners(const std::vector<at::Tensor>& tensors,
                             const std::vector<int>& owners) override {
    real_.broadcast_from_owners(tensors, owners);
  }
  void gather_to_root(const std::vector<at::Tensor>& tensors,
                      const std::vector<int>& owners) override {
    real_.gather_to_root(tensors, owners);
  }
  void set_timeout(double seconds) override { real_.set_timeout(seconds); }
  void set_activity(std::string activity) override { real_.set_activity(std::move(activity)); }
  double seconds_waiting() const override { return real_.seconds_waiting(); }
  void set_grace(double seconds) override { real_.set_grace(seconds); }
  std::optional<ExitCode> failure() const override { return real_.failure(); }
  double time_exchange(int peer, int64_t bytes) override {
    return real_.time_exchange(peer, bytes);
  }

  std::unique_ptr<Request> all_reduce(std::vector<at::Tensor> parts,
                                      const Reduction& reduction) override {
    bytes_launched += static_cast<int64_t>(parts[0].nbytes());
    return std::make_unique<Late>(*this, std::move(parts), reduction);
  }

  int64_t bytes_launched = 0;
  int writes_in_flight = 0;

 private:
  class Late : public Request {
   public:
    Late(LateCommunicator& owner, std::vector<at::Tensor> parts, Reduction reduction)
        : owner_(owner), parts_(std::move(parts)), reduction_(std::move(reduction)) {
      for (const at::Tensor& part : parts_) {
        saved_.push_back(part.clone());
        part.fill_(NAN);
      }
    }

    void wait() override {
      for (const at::Tensor& part : parts_) {
        if (!part.isnan().all().item<bool>()) ++owner_.writes_in_flight;
      }
      owner_.real_.all_reduce(saved_, reduction_)->wait();
      parts_[0].copy_(saved_[0]);
    }

   private:
    LateCommunicator& owner_;
    std::vector<at::Tensor> parts_;
    std::vector<at::Tensor> saved_;
    Reduction reduction_;
  };

  Communicator& real_;
};

}  // namespace lockstep::testing
