#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "comm/sum_tree.h"

namespace lockstep {

/// A tensor operation under way. Dropping it abandons the result, and is safe.
class Request {
 public:
  virtual ~Request() = default;
  /// After this the result may be read: at once on the CPU, in stream order on a GPU.
  virtual void wait() = 0;
};

/// How `Communicator::all_reduce` combines the parts of all ranks.
struct Reduction {
  SumPlan plan;
  /// The sum is divided by this, last.
  int64_t divisor = 1;
  /// False lets a device's own all-reduce choose the order of the additions. It needs one part a
  /// rank. Every rank gets the same bits either way.
  bool ordered = true;
  /// Float32 parts travel as bfloat16, and their sum is rounded to it. Not with `ordered`.
  bool compress = false;
  /// Unless empty, makes it a reduce-scatter: the parts are consecutive runs of these lengths, one
  /// a rank, and a rank gets the sum of its own run only. The rest of `parts[0]` is unspecified.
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
  /// Among the ranks on this host.
  virtual int local_rank() const = 0;
  virtual int local_size() const = 0;
  virtual const std::string& host() const = 0;

  /// The CPU, until `use_device` has chosen.
  virtual at::Device device() const = 0;
  /// Collective; called once. "cuda" takes the GPU of this local rank, and "auto" does so if the
  /// build and the hosts have GPUs. No GPU, or two ranks on one, is an `InputError`.
  virtual void use_device(const std::string& choice) = 0;

  /// Collective. Every rank's bytes, by rank; their lengths may differ.
  virtual std::vector<std::string> all_gather(std::string_view bytes) = 0;
  /// Collective. Rank 0's bytes.
  virtual std::string broadcast(std::string bytes) = 0;
  /// Collective.
  virtual void barrier() = 0;

  /// Collective. The same two for numbers, containers and structs that convert to JSON, such as
  /// by NLOHMANN_DEFINE_TYPE_INTRUSIVE. Floating-point values arrive with all their bits.
  template <class T>
    requires(!std::convertible_to<const T&, std::string_view>)
  std::vector<T> all_gather(const T& value) {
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
  /// travel together, in bounded extra memory. On a GPU this is in stream order, and the host does
  /// not wait.
  virtual void broadcast_from_owners(const std::vector<at::Tensor>& tensors,
                                     const std::vector<int>& owners) = 0;
  /// Collective. The same, with rank 0 as the owner of them all.
  void broadcast_from_root(const std::vector<at::Tensor>& tensors) {
    broadcast_from_owners(tensors, std::vector<int>(tensors.size(), 0));
  }
  /// Collective. As `broadcast_from_owners`, but only rank 0 receives, into CPU tensors, and it has
  /// them on return. On the other ranks the tensors that they do not own are ignored, and may be
  /// undefined.
  virtual void gather_to_root(const std::vector<at::Tensor>& tensors,
                              const std::vector<int>& owners) = 0;

  /// How long any wait may last before the job ends. Ten minutes at first.
  virtual void set_timeout(double seconds) = 0;
  /// What this rank is doing, such as "step 12", for failure messages. Cheap; any thread.
  virtual void set_activity(std::string activity) = 0;
  /// The running total of the time that this rank has spent blocked on others.
  virtual double seconds_waiting() const = 0;

 private:
  template <class T>
  static std::string encode(const T& value) {
    std::string bytes;
    nlohmann::json::to_cbor(nlohmann::json(value), bytes);
    return bytes;
  }
  template <class T>
  static T decode(const std::string& bytes) {
    return nlohmann::json::from_cbor(bytes).get<T>();
  }
};

}  // namespace lockstep
