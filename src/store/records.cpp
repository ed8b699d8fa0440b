#include "store/records.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/checksum.h"
#include "core/error.h"
#include "core/random.h"
#include "core/text_hash.h"
#include "store/order.h"

namespace lockstep {
namespace {

struct RecordHead {
  uint64_t offset;
  uint64_t text_offset;
  int64_t label;
  float peak;
  uint8_t encoding;
  uint8_t axes;
  uint16_t unused;
};
static_assert(sizeof(RecordHead) == IndexLayout::kRecordHead);

template <class T>
void append_raw(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

void append_counted(std::string& bytes, std::string_view text) {
  if (text.size() > UINT32_MAX) fail_input("a name or a field has more than 4 GB");
  append_raw(bytes, static_cast<uint32_t>(text.size()));
  bytes += text;
}

IndexFacts facts_of(const ShardIndex& index) {
  IndexFacts facts;
  Extremes extremes;
  for (int64_t i = 0; i < std::ssize(index.names); ++i) {
    extremes.add({i, index.encodings[i], index.labels[i], index.shapes[i]});
    facts.axes = std::max(facts.axes, std::ssize(index.shapes[i]));
    facts.item_bytes = index.offsets[i] + index.sizes[i];
  }
  facts.extremes = extremes.forms();
  for (const std::vector<std::string>& column : index.fields) {
    facts.are_numbers.push_back(std::ranges::all_of(
        column, [](const std::string& text) { return plain_number(text).has_value(); }));
  }
  return facts;
}

}  // namespace

uint64_t content_hash(Encoding encoding, std::span<const int64_t> shape, std::string_view bytes) {
  const uint64_t form =
      checksum(shape.data(), shape.size_bytes()) + static_cast<uint64_t>(encoding);
  return checksum(bytes.data(), bytes.size()) ^ mix_bits(form);
}

bool IndexLayout::parse_record(const uint8_t* bytes, StoreKind kind, ItemRecord& record) const {
  RecordHead head{};
  std::array<uint64_t, 2> ends{};
  std::memcpy(&head, bytes, sizeof head);
  std::memcpy(ends.data(), bytes + record_size(), sizeof ends);
  if (head.offset > ends[0] || ends[0] > item_bytes || head.text_offset > ends[1] ||
      ends[1] > size || head.axes > axes || !is_encoding(head.encoding) || head.label < kNoLabel ||
      !std::isfinite(head.peak) || head.peak < 0) {
    return false;
  }
  record.offset = head.offset;
  record.size = ends[0] - head.offset;
  record.text_offset = head.text_offset;
  record.text_size = ends[1] - head.text_offset;
  record.label = head.label;
  record.peak = head.peak;
  record.encoding = static_cast<Encoding>(head.encoding);
  record.axes = head.axes;
  std::memcpy(record.sides.data(), bytes + sizeof head, head.axes * sizeof(int64_t));
  return fits_bytes(record.encoding, record.shape(), record.size) &&
         fits_kind(kind, record.encoding, record.shape());
}

std::string encode_records(const ShardIndex& index, IndexFacts& facts) {
  facts = facts_of(index);
  const size_t items = index.names.size();
  const IndexLayout layout{items, static_cast<uint64_t>(facts.axes), index.fields.size()};
  std::string bytes;
  std::string texts;
  for (size_t i = 0; i < items; ++i) {
    append_raw(bytes,
               RecordHead{index.offsets[i], layout.texts_start() + texts.size(), index.labels[i],
                          index.peaks[i], static_cast<uint8_t>(index.encodings[i]),
                          static_cast<uint8_t>(index.shapes[i].size()), 0});
    for (const int64_t side : index.shapes[i]) append_raw(bytes, side);
    bytes.resize((i + 1) * layout.record_size());
    append_counted(texts, index.names[i]);
    for (const std::vector<std::string>& column : index.fields) append_counted(texts, column[i]);
  }
  append_raw(bytes, RecordHead{facts.item_bytes, layout.texts_start() + texts.size()});
  bytes.resize(layout.hashes_start(kStemHash));
  for (const std::string& name : index.names) append_raw(bytes, text_hash(stem_of(name)));
  for (const uint64_t content : index.contents) append_raw(bytes, content);
  bytes.resize(layout.hashes_start(kFirstFieldHash));
  for (const std::vector<std::string>& column : index.fields) {
    for (const std::string& text : column) append_raw(bytes, checksum(text.data(), text.size()));
  }
  return bytes + texts;
}

std::optional<std::vector<std::string>> split_texts(std::string_view text, size_t fields) {
  std::vector<std::string> texts;
  for (uint32_t size = 0; texts.size() <= fields; text.remove_prefix(sizeof size + size)) {
    if (text.size() < sizeof size) return std::nullopt;
    std::memcpy(&size, text.data(), sizeof size);
    if (size > text.size() - sizeof size) return std::nullopt;
    texts.emplace_back(text.substr(sizeof size, size));
  }
  return texts;
}

std::optional<double> plain_number(std::string_view text) {
  double value = 0;
  const char* last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, value);
  const bool fits = std::abs(value) <= std::numeric_limits<float>::max();
  return error == std::errc() && end == last && fits ? std::optional(value) : std::nullopt;
}

}  // namespace lockstep
