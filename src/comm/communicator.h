#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/sum_tree.h"
#include "core/error.h"

namespace lockstep {

/// An asynchronous collective, like c10d's `Work`. Dropping it abandons the result, and is safe.
class Request {
 public:
  virtual ~Request() = default;
  /// Makes the result readable: at once on the CPU, in stream order on a GPU.
  virtual void wait() = 0;
};

/// How `Communicator::all_reduce` combines the parts of all ranks.
struct Reduction {
  SumPlan plan;
  /// The finished sum is divided by this number.
  int64_t divisor = 1;
  /// False lets a device's own all-reduce choose the order of the additions. It needs one part a
  /// rank. Every rank gets the same bits either way.
  bool ordered = true;
  /// Float32 parts travel as bfloat16, and their sum is rounded to it. It excludes `ordered`.
  bool compress = false;
  /// Shard lengths, one a rank, make this a reduce-scatter: a rank gets the sum of its own shard
  /// only, and the rest of `parts[0]` is unspecified. An all-reduce leaves this empty.
  std::vector<int64_t> owned;
};

/// The ranks of one job. One process is a group of one.
///
/// A collective call is made by every rank, in the same order, by one thread at a time. Every wait
/// has a deadline, and throws once the job has failed on any rank: let that reach `run_on_ranks`.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  /// The local rank and size count only the ranks on this host.
  virtual int local_rank() const = 0;
  virtual int local_size() const = 0;
  virtual const std::string& host() const = 0;

  /// This rank's device is the CPU until `use_device` has chosen another.
  virtual at::Device device() const = 0;
  /// Collective; called once. "cuda" takes the GPU of this local rank, and "auto" does so if the
  /// build and the hosts have GPUs. No GPU, or two ranks on one, is an `InputError`.
  virtual void use_device(const std::string& choice) = 0;

  /// Collective. Returns every rank's bytes, by rank; their lengths may differ.
  virtual std::vector<std::string> all_gather(std::string_view bytes) = 0;
  /// Collective. Returns rank 0's bytes on every rank.
  virtual std::string broadcast(std::string bytes) = 0;
  /// Collective. Returns once every rank has called it.
  virtual void barrier() = 0;

  /// Collective. These all-gather and broadcast any value that converts to JSON, like PyTorch's
  /// `all_gather_object`. Doubles keep all their bits, and strings need not be UTF-8.
  template <class T>
    requires(!std::convertible_to<const T&, std::string_view>)
  std::vector<T> all_gather(const T& value) {
    if (size() == 1) return std::vector<T>(1, value);
    std::vector<T> all;
    for (const std::string& bytes : all_gather(encode(value))) all.push_back(decode<T>(bytes));
    return all;
  }
  template <class T>
    requires(!std::convertible_to<const T&, std::string_view>)
  T broadcast(const T& value) {
    return decode<T>(broadcast(rank() == 0 ? encode(value) : std::string()));
  }

  /// Collective, and returns at once. Adds the parts of all ranks, element by element, into every
  /// rank's `parts[0]`; the other parts are overwritten. This rank gives as many as the plan says:
  /// contiguous, of one size, float32 or float64, on the CPU or on `device()`. None may be touched
  /// until the request has been waited for. These calls are ordered among themselves only, so
  /// control collectives may run meanwhile.
  virtual std::unique_ptr<Request> all_reduce(std::vector<at::Tensor> parts,
                                              const Reduction& reduction) = 0;

  /// Collective. Each tensor takes, on every rank, the bits that it has on its owner. Tensors are
  /// contiguous, of any type, on the CPU or on `device()`, and alike on all ranks. Small ones
  /// are packed together, in bounded extra memory. On a GPU this is in stream order, and the host
  /// does not wait.
  virtual void broadcast_from_owners(const std::vector<at::Tensor>& tensors,
                                     const std::vector<int>& owners) = 0;
  /// Collective. Each tensor takes, on every rank, the bits that it has on rank 0.
  void broadcast_from_root(const std::vector<at::Tensor>& tensors) {
    broadcast_from_owners(tensors, std::vector<int>(tensors.size(), 0));
  }
  /// Collective. Copies each tensor from its owner into rank 0's CPU tensor, and waits for that.
  /// The other ranks' tensors that they do not own are ignored, and may be undefined.
  virtual void gather_to_root(const std::vector<at::Tensor>& tensors,
                              const std::vector<int>& owners) = 0;

  /// Sets how long any wait may last before the job ends. The default is ten minutes.
  virtual void set_timeout(double seconds) = 0;
  /// Any thread may cheaply say what this rank is doing, such as "step 12", for failure messages.
  virtual void set_activity(std::string activity) = 0;
  /// The running total of the time that this rank has spent blocked on others.
  virtual double seconds_waiting() const = 0;
  /// If the job fails with code 1, this rank is given this long to save before it is ended.
  virtual void set_grace(double seconds) = 0;
  /// The job's exit code, once it has failed and its waits throw.
  virtual std::optional<ExitCode> failure() const = 0;
  /// Returns the seconds that it takes to trade `bytes` each way with `peer`, which must call it
  /// too.
  virtual double time_exchange(int peer, int64_t bytes) = 0;

 private:
  // MessagePack keeps the sign and payload of a NaN, which CBOR and JSON text would lose.
  template <class T>
  static std::string encode(const T& value) {
    std::string bytes;
    nlohmann::json::to_msgpack(nlohmann::json(value), bytes);
    return bytes;
  }
  template <class T>
  static T decode(const std::string& bytes) {
    return nlohmann::json::from_msgpack(bytes).get<T>();
  }
};

}  // namespace lockstep
