#include "comm/packed_broadcast.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>

#include "core/error.h"

namespace lockstep {
namespace {

// Tensors are cut only at multiples of this, since unaligned copies are slow.
constexpr int64_t kCutBytes = 256;

struct PackedMessage {
  int owner = 0;
  std::vector<at::Tensor> pieces;
  int64_t bytes = 0;
};

struct MessageRound {
  std::vector<PackedMessage> messages;
  std::map<int, size_t> mixed;  // The message that takes each owner's small pieces.
};

// The view is built directly, since a chain of view operators costs more than copying a small
// tensor does, and would bring a weight's autograd history along.
at::Tensor byte_view(const at::Tensor& tensor, int64_t offset, int64_t length) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(tensor.storage()), tensor.key_set(),
      caffe2::TypeMeta::Make<uint8_t>());
  view.unsafeGetTensorImpl()->set_storage_offset(tensor.storage_offset() * tensor.element_size() +
                                                 offset);
  view.unsafeGetTensorImpl()->set_sizes_contiguous({length});
  return view;
}

std::vector<MessageRound> plan_messages(const std::vector<Owned>& tensors, const Packing& packing) {
  std::vector<MessageRound> rounds;
  std::map<int, int64_t> planned;  // The bytes planned so far, by owner.
  for (const auto& [tensor, owner] : tensors) {
    int64_t& position = planned[owner];
    const auto bytes = static_cast<int64_t>(tensor.nbytes());
    for (int64_t offset = 0; offset < bytes;) {
      if (position / packing.round_bytes == std::ssize(rounds)) rounds.emplace_back();
      MessageRound& round = rounds[position / packing.round_bytes];
      const int64_t length =
          std::min(bytes - offset, packing.round_bytes - position % packing.round_bytes);
      size_t index = round.messages.size();
      if (length < packing.alone_bytes) index = round.mixed.emplace(owner, index).first->second;
      if (index == round.messages.size()) round.messages.push_back({.owner = owner});
      round.messages[index].pieces.push_back(byte_view(tensor, offset, length));
      round.messages[index].bytes += length;
      offset += length;
      position += (length + kCutBytes - 1) / kCutBytes * kCutBytes;
    }
  }
  return rounds;
}

// The pieces to copy, and their places in the buffers of packed messages.
struct PieceCopies {
  std::vector<at::Tensor> pieces;
  std::vector<at::Tensor> places;

  void add(const PackedMessage& message, const at::Tensor& packed) {
    int64_t offset = 0;
    for (const at::Tensor& piece : message.pieces) {
      pieces.push_back(piece);
      places.push_back(byte_view(packed, offset, piece.numel()));
      offset += piece.numel();
    }
  }
};

}  // namespace

void check_owners(const std::vector<int>& owners, size_t count, int ranks) {
  if (owners.size() != count) fail("{} tensors have {} owners", count, owners.size());
  for (const int owner : owners) {
    if (owner < 0 || owner >= ranks) fail("rank {} of {} cannot own a tensor", owner, ranks);
  }
}

Packing packing_for(at::Device device, int ranks) {
  constexpr int64_t kAllOwnersBytes = int64_t{64} << 20;
  // On a GPU a message costs more, and a copy less.
  return {.device = device,
          .round_bytes = std::max(kAllOwnersBytes / ranks / kCutBytes, int64_t{1024}) * kCutBytes,
          .alone_bytes = device.is_cpu() ? int64_t{64} << 10 : int64_t{4} << 20};
}

void packed_broadcast(const std::vector<Owned>& tensors, int rank, const Packing& packing,
                      const std::function<void(const std::vector<Owned>&)>& exchange) {
  for (const MessageRound& round : plan_messages(tensors, packing)) {
    std::vector<Owned> buffers;
    PieceCopies out;
    PieceCopies in;
    for (const PackedMessage& message : round.messages) {
      if (message.pieces.size() == 1 && message.pieces[0].device() == packing.device) {
        buffers.push_back({message.pieces[0], message.owner});
        continue;
      }
      const at::Tensor packed =
          at::empty({message.bytes}, at::device(packing.device).dtype(at::kByte));
      (message.owner == rank ? out : in).add(message, packed);
      buffers.push_back({packed, message.owner});
    }
    if (!out.pieces.empty()) at::_foreach_copy_(out.places, out.pieces);
    exchange(buffers);
    if (!in.pieces.empty()) at::_foreach_copy_(in.pieces, in.places);
  }
  // Like any in-place operation, this bumps the version, so that cached derived values go stale.
  for (const auto& [tensor, owner] : tensors) {
    if (owner != rank && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace lockstep
