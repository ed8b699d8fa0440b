#include "engine/metric_transfer.h"

#include <ATen/ATen.h>

#include <algorithm>

namespace lockstep {
namespace {

using Packed = nlohmann::json;

// A value travels as itself if it is plain, and otherwise as an array that starts with its kind.
enum class PackedKind : uint8_t { kTensor, kList, kDict };

Packed pack_value(const Value& value) {
  if (value.is_tensor()) {
    const at::Tensor x = value.tensor().contiguous();
    const auto* bytes = static_cast<const uint8_t*>(x.const_data_ptr());
    return Packed::array({PackedKind::kTensor, x.scalar_type(), x.sizes().vec(),
                          Packed::binary({bytes, bytes + x.nbytes()})});
  }
  if (value.is_list()) {
    Packed list = Packed::array({PackedKind::kList});
    for (const Value& item : value.list()) list.push_back(pack_value(item));
    return list;
  }
  if (value.is_dict()) {
    Packed dict = Packed::array({PackedKind::kDict});
    for (const auto& [key, item] : value.dict())
      dict.push_back(Packed::array({key, pack_value(item)}));
    return dict;
  }
  if (value.is_flag()) return value.flag();
  if (value.is_integer()) return value.integer();
  if (value.is_number()) return value.number();
  return value.is_string() ? Packed(value.string()) : Packed();
}

Value unpack_value(const Packed& packed) {
  if (packed.is_boolean()) return packed.get<bool>();
  if (packed.is_number_integer()) return packed.get<int64_t>();
  if (packed.is_number()) return packed.get<double>();
  if (packed.is_string()) return packed.get<std::string>();
  if (packed.is_null()) return {};
  const auto kind = packed[0].get<PackedKind>();
  if (kind == PackedKind::kTensor) {
    at::Tensor x =
        at::empty(packed[2].get<std::vector<int64_t>>(), packed[1].get<at::ScalarType>());
    std::ranges::copy(packed[3].get_binary(), static_cast<uint8_t*>(x.data_ptr()));
    return x;
  }
  Values list;
  Value::Dict dict;
  for (size_t i = 1; i < packed.size(); ++i) {
    if (kind == PackedKind::kList) {
      list.push_back(unpack_value(packed[i]));
    } else {
      dict.emplace_back(packed[i][0].get<std::string>(), unpack_value(packed[i][1]));
    }
  }
  return kind == PackedKind::kList ? Value(list) : Value(dict);
}

Packed pack_item(const SampleOrigin& origin, const ItemResult& item) {
  const auto optional = [](std::optional<double> x) { return x ? Packed(*x) : Packed(); };
  const auto shown = [](const ShownValue& value) {
    return std::visit([](const auto& x) { return Packed(x); }, value);
  };
  std::vector<int64_t> cells;
  for (const ClassCell& cell : item.cells)
    cells.insert(cells.end(), {cell.target, cell.predicted, cell.count});
  return Packed::array({origin.name, origin.item, shown(item.prediction), shown(item.target),
                        optional(item.score), optional(item.loss), item.has_nan, item.sum,
                        item.count, item.classes, item.multi_label, item.lone_score, cells,
                        pack_value(item.kept)});
}

std::pair<SampleOrigin, ItemResult> unpack_item(const Packed& packed) {
  auto next = packed.begin();
  const auto read = [&next](auto&... members) { ((next++)->get_to(members), ...); };
  SampleOrigin origin;
  ItemResult item;
  read(origin.name, origin.item);
  for (ShownValue* member : {&item.prediction, &item.target}) {
    *member = next->is_string() ? ShownValue(next->get<std::string>()) : next->get<double>();
    ++next;
  }
  for (std::optional<double>* member : {&item.score, &item.loss}) {
    if (!next->is_null()) *member = next->get<double>();
    ++next;
  }
  std::vector<int64_t> cells;
  read(item.has_nan, item.sum, item.count, item.classes, item.multi_label, item.lone_score, cells);
  for (size_t i = 0; i < cells.size(); i += 3)
    item.cells.push_back({cells[i], cells[i + 1], cells[i + 2]});
  item.kept = unpack_value(*next);
  return {std::move(origin), std::move(item)};
}

// Returns the next items from `sent` on, and frees them. The bytes are empty after the last.
std::string next_piece(const std::vector<SampleOrigin>& origins, std::vector<ItemResult>& results,
                       size_t& sent) {
  constexpr size_t kPieceBytes = size_t{4} << 20U;
  constexpr size_t kPlainBytes = 512;
  Packed items = Packed::array();
  for (size_t bytes = 0; sent < results.size() && bytes < kPieceBytes; ++sent) {
    const ItemResult item = std::move(results[sent]);
    items.push_back(pack_item(origins[sent], item));
    bytes += kPlainBytes + (item.cells.size() * sizeof(ClassCell));
    for (const at::Tensor& tensor : item.kept.tensors()) bytes += tensor.nbytes();
  }
  std::string piece;
  if (!items.empty()) Packed::to_msgpack(items, piece);
  return piece;
}

}  // namespace

void gather_items(Communicator& comm, std::vector<SampleOrigin>& origins,
                  std::vector<ItemResult>& results) {
  if (comm.size() == 1) return;
  std::vector<std::vector<std::pair<SampleOrigin, ItemResult>>> received(comm.size());
  for (size_t sent = 0;;) {
    std::string mine = comm.rank() == 0 ? "" : next_piece(origins, results, sent);
    const std::vector<int64_t> sizes = comm.all_gather(std::ssize(mine));
    std::vector<at::Tensor> pieces;
    std::vector<int> owners;
    for (int rank = 1; rank < comm.size(); ++rank) {
      if (sizes[rank] == 0) continue;
      owners.push_back(rank);
      at::Tensor& piece = pieces.emplace_back();
      if (comm.rank() == 0) piece = at::empty({sizes[rank]}, at::kByte);
      if (comm.rank() == rank) piece = at::from_blob(mine.data(), {sizes[rank]}, at::kByte);
    }
    if (owners.empty()) break;
    comm.gather_to_root(pieces, owners);
    for (size_t i = 0; i < pieces.size() && comm.rank() == 0; ++i) {
      const std::span<const uint8_t> bytes = host_values<uint8_t>(pieces[i]);
      for (const Packed& item : Packed::from_msgpack(bytes.begin(), bytes.end()))
        received[owners[i]].push_back(unpack_item(item));
    }
  }
  for (auto& theirs : received) {
    for (auto& [origin, result] : std::exchange(theirs, {})) {
      origins.push_back(std::move(origin));
      results.push_back(std::move(result));
    }
  }
}

}  // namespace lockstep
