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

struct Parcel {
  int owner = 0;
  std::vector<at::Tensor> pieces;
  int64_t bytes = 0;
};

struct ParcelRound {
  std::vector<Parcel> parcels;
  std::map<int, size_t> mixed;  // Which parcel takes an owner's small pieces.
};

// Built directly: a chain of view operators costs more than copying a small tensor does, and would
// bring a weight's autograd history along.
at::Tensor byte_view(const at::Tensor& tensor, int64_t offset, int64_t length) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      c10::TensorImpl::VIEW, c10::Storage(tensor.storage()), tensor.key_set(),
      caffe2::TypeMeta::Make<uint8_t>());
  view.unsafeGetTensorImpl()->set_storage_offset(tensor.storage_offset() * tensor.element_size() +
                                                 offset);
  view.unsafeGetTensorImpl()->set_sizes_contiguous({length});
  return view;
}

std::vector<ParcelRound> plan_parcels(const std::vector<Owned>& tensors, const Packing& packing) {
  std::vector<ParcelRound> rounds;
  std::map<int, int64_t> planned;  // Bytes, by owner.
  for (const auto& [tensor, owner] : tensors) {
    int64_t& position = planned[owner];
    const auto bytes = static_cast<int64_t>(tensor.nbytes());
    for (int64_t offset = 0; offset < bytes;) {
      if (position / packing.round_bytes == std::ssize(rounds)) rounds.emplace_back();
      ParcelRound& round = rounds[position / packing.round_bytes];
      const int64_t length =
          std::min(bytes - offset, packing.round_bytes - position % packing.round_bytes);
      size_t index = round.parcels.size();
      if (length < packing.alone_bytes) index = round.mixed.emplace(owner, index).first->second;
      if (index == round.parcels.size()) round.parcels.push_back({.owner = owner});
      round.parcels[index].pieces.push_back(byte_view(tensor, offset, length));
      round.parcels[index].bytes += length;
      offset += length;
      position += (length + kCutBytes - 1) / kCutBytes * kCutBytes;
    }
  }
  return rounds;
}

// Pieces, and their places in packed parcels.
struct PieceCopies {
  std::vector<at::Tensor> pieces;
  std::vector<at::Tensor> places;

  void add(const Parcel& parcel, const at::Tensor& packed) {
    int64_t offset = 0;
    for (const at::Tensor& piece : parcel.pieces) {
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
                      const std::function<void(const std::vector<Owned>&)>& carry) {
  for (const ParcelRound& round : plan_parcels(tensors, packing)) {
    std::vector<Owned> messages;
    PieceCopies out;
    PieceCopies in;
    for (const Parcel& parcel : round.parcels) {
      if (parcel.pieces.size() == 1 && parcel.pieces[0].device() == packing.device) {
        messages.push_back({parcel.pieces[0], parcel.owner});
        continue;
      }
      const at::Tensor packed =
          at::empty({parcel.bytes}, at::device(packing.device).dtype(at::kByte));
      (parcel.owner == rank ? out : in).add(parcel, packed);
      messages.push_back({packed, parcel.owner});
    }
    if (!out.pieces.empty()) at::_foreach_copy_(out.places, out.pieces);
    carry(messages);
    if (!in.pieces.empty()) at::_foreach_copy_(in.pieces, in.places);
  }
  // As any operation in place does, for whoever keeps something derived from them.
  for (const auto& [tensor, owner] : tensors) {
    if (owner != rank && !tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace lockstep
