#include "engine/batch_keys.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "core/tensor/full_precision.h"

namespace lockstep {

bool BatchKeys::are_needed(const PhaseSpec& phase, StepInfo when) {
  return phase.condition.holds_at(when) &&
         std::ranges::any_of(phase.losses, [&](const LossSpec& spec) {
           return spec.spans_batch() && spec.condition.holds_at(when);
         });
}

BatchKeys::BatchKeys(const PhaseSpec& phase, StepInfo when) {
  for (const LossSpec& spec : phase.losses) {
    if (!spec.spans_batch() || !spec.condition.holds_at(when)) continue;
    for (const std::string& key : spec.loss->inputs(when.step)) readers_.try_emplace(key, &spec);
  }
}

void BatchKeys::put(size_t index, const State& state, int64_t samples) {
  pieces_.resize(std::max(pieces_.size(), index + 1));
  local_.resize(pieces_.size());
  pieces_[index].samples = samples;
  for (const auto& [key, reader] : readers_) {
    const Value& value = state.at(key);
    Form& form = pieces_[index].forms[key];
    if (value.is_tensor() && value.tensor().dim() > 0 && value.tensor().is_leaf() &&
        value.tensor().requires_grad()) {
      fail_input(
          "{}: has scope = \"batch\", so the parameter '{}' would be repeated for each "
          "micro-batch; apply it to the samples in the network",
          reader->where, key);
    }
    if (value.is_tensor()) {
      // A copy, since a view such as the first token's would keep all tokens alive.
      const at::Tensor& tensor = local_[index][key] = widened(value.tensor().detach()).clone();
      form = {true, tensor.sizes().vec(), static_cast<int>(tensor.scalar_type())};
      form.may_be_padded = state.has_padding(key);
    } else if (value.is_list() && std::ranges::all_of(value.list(), &Value::is_string)) {
      for (const Value& text : value.list()) form.texts.push_back(text.string());
    } else {
      fail_input(
          "{}: has scope = \"batch\", so '{}' must be a tensor or a list of text, but is {}; give "
          "each tensor a key of its own, and constants as `args`",
          reader->where, key, value.describe());
    }
  }
}

void BatchKeys::join(Communicator* comm) {
  if (comm != nullptr) {
    for (Piece& piece : pieces_) piece.rank = comm->rank();
    for (const auto& theirs : comm->all_gather(std::exchange(pieces_, {})))
      pieces_.insert(pieces_.end(), theirs.begin(), theirs.end());
  }
  for (const auto& [key, reader] : readers_) {
    check_forms(key);
    if (!pieces_[0].forms.at(key).is_tensor) continue;
    const at::Tensor whole = join_tensor(key, comm);
    joined_.push_back({key, whole.set_requires_grad(comm != nullptr && whole.is_floating_point())});
  }
  local_.clear();
}

void BatchKeys::check_forms(const std::string& key) const {
  const auto kind = [](const Form& form) {
    std::vector<int64_t> shape = form.shape;
    if (!shape.empty()) shape[0] = 0;
    return std::tuple(form.is_tensor, form.type, shape);
  };
  const auto describe = [](const Form& form) -> std::string {
    if (!form.is_tensor) return "text";
    const auto type = static_cast<at::ScalarType>(form.type);
    return fmt::format("{} {}", c10::getDtypeNames(type).first, format_shape(form.shape));
  };
  const Form& first = pieces_[0].forms.at(key);
  for (const Piece& piece : pieces_) {
    if (kind(piece.forms.at(key)) == kind(first)) continue;
    fail_input(
        "{}: has scope = \"batch\", but '{}' is {} in one micro-batch and {} in another, which "
        "cannot be joined; pool it first, or pad it to one length",
        readers_.at(key)->where, key, describe(first), describe(piece.forms.at(key)));
  }
}

at::Tensor BatchKeys::join_tensor(const std::string& key, Communicator* comm) const {
  std::vector<at::Tensor> parts;
  for (const auto& tensors : local_) parts.push_back(at::atleast_1d(tensors.at(key)));
  const Form& form = pieces_[0].forms.at(key);
  std::vector<int64_t> shape = form.shape.empty() ? std::vector<int64_t>{0} : form.shape;
  shape[0] = 0;
  at::Tensor own =
      parts.empty()
          ? at::empty(shape,
                      at::device(comm->device()).dtype(static_cast<at::ScalarType>(form.type)))
          : at::cat(parts).contiguous();
  if (comm == nullptr || comm->size() == 1) return own;
  std::vector<int64_t> rows(comm->size());
  for (const Piece& piece : pieces_) rows[piece.rank] += piece.forms.at(key).rows();
  std::vector<int> owners;
  parts.clear();
  for (int rank = 0; rank < comm->size(); ++rank) {
    shape[0] = rows[rank];
    parts.push_back(rank == comm->rank() ? own : own.new_empty(shape));
    owners.push_back(rank);
  }
  comm->broadcast_from_owners(parts, owners);
  return at::cat(parts);
}

int64_t BatchKeys::samples() const {
  int64_t total = 0;
  for (const Piece& piece : pieces_) total += piece.samples;
  return total;
}

State BatchKeys::state() const {
  State state;
  for (const auto& [key, reader] : readers_) {
    Values texts;
    for (const Piece& piece : pieces_)
      texts.insert(texts.end(), piece.forms.at(key).texts.begin(), piece.forms.at(key).texts.end());
    state.set(key, std::move(texts));
  }
  for (const auto& [key, whole] : joined_) {
    const bool is_scalar = pieces_[0].forms.at(key).shape.empty();
    if (is_scalar && !whole.is_floating_point()) {
      fail_input(
          "{}: has scope = \"batch\", but '{}' is one integer, whose sum and mean differ; "
          "give it one dimension",
          readers_.at(key)->where, key);
    }
    state.set(key, is_scalar ? whole.mean() : whole);
    const auto is_padded = [&key](const Piece& piece) { return piece.forms.at(key).may_be_padded; };
    if (std::ranges::none_of(pieces_, is_padded)) continue;
    state.defer_paddings(key, [key]() -> Paddings {
      fail_input("'{}' may hold padding, which this loss cannot leave out with scope = \"batch\"",
                 key);
    });
  }
  return state;
}

at::Tensor BatchKeys::part_of(const at::Tensor& whole, const std::string& key,
                              int64_t number) const {
  int64_t begin = 0;
  for (int64_t i = 0; i < number; ++i) begin += pieces_[i].forms.at(key).rows();
  const Form& form = pieces_.at(number).forms.at(key);
  return whole.narrow(0, begin, form.rows()).reshape(form.shape);
}

}  // namespace lockstep
