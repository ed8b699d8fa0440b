#pragma once

#include <map>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "recipe/phase.h"

namespace lockstep {

/// Joins, over consecutive micro-batches, the keys that a phase's losses over the whole batch read.
/// Tensors are joined along their first dimension and lists of text end to end; a scalar becomes
/// its mean. Anything else is an `InputError`. The phase must outlive it.
class BatchKeys {
 public:
  /// Whether the phase has a loss over the whole batch at that time.
  static bool are_needed(const PhaseSpec& phase, StepInfo when);

  BatchKeys(const PhaseSpec& phase, StepInfo when);

  /// Keeps local micro-batch `index`'s keys, detached. They may come in any order.
  void put(size_t index, const State& state, int64_t samples);
  /// Joins what has been put. With `comm` it is collective, and joins all ranks' micro-batches,
  /// of which a rank may have none, without waiting for the device. A floating-point tensor then
  /// requires a gradient.
  void join(Communicator* comm);

  /// These two count the local micro-batches before `join`, and all of them after it.
  size_t micro_batches() const { return pieces_.size(); }
  int64_t samples() const;

  /// The joined keys.
  State state() const;
  /// The joined tensors, by key. A scalar has an element for each micro-batch.
  const NamedTensors& tensors() const { return joined_; }
  /// Returns micro-batch `number`'s part of `whole`, which is shaped like the joined `key`.
  at::Tensor part_of(const at::Tensor& whole, const std::string& key, int64_t number) const;

 private:
  // All that another rank must know of one key in one micro-batch.
  struct Form {
    bool is_tensor = false;
    std::vector<int64_t> shape;
    int type = 0;
    std::vector<std::string> texts;
    bool may_be_padded = false;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(Form, is_tensor, shape, type, texts, may_be_padded)

    int64_t rows() const { return shape.empty() ? 1 : shape[0]; }
  };
  struct Piece {
    int64_t samples = 0;
    std::map<std::string, Form> forms;
    int rank = 0;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(Piece, samples, forms, rank)
  };

  void check_forms(const std::string& key) const;
  at::Tensor join_tensor(const std::string& key, Communicator* comm) const;

  std::map<std::string, const LossSpec*> readers_;  // Each key's first loss, for messages.
  std::vector<Piece> pieces_;
  std::vector<std::map<std::string, at::Tensor>> local_;
  NamedTensors joined_;
};

}  // namespace lockstep
