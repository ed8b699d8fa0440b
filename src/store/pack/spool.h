#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "store/pack/source.h"

namespace lockstep {

/// An item that a program hands over.
struct GivenItem {
  std::string name;
  std::optional<std::string> label;  ///< It is absent if the item does not mention one.
  /// A file to copy, the bytes of an audio or picture file, an array, or why there is nothing.
  std::variant<fs::path, std::string, Array, Reject> media;
  std::vector<std::pair<std::string, std::string>> fields;  ///< Each column and its text.
};

/// Keeps a stream of items on disk until they are packed. Classes are numbered, and a store is
/// compared with its source, before any shard is written, and a stream can be read only once.
///
/// Each member of a group writes one part, in a `folder` that all can read. The caller removes it.
class Spool {
 public:
  Spool(const PackOptions& options, const fs::path& folder, int64_t part);

  /// Copies the item's bytes at once, so its file may then change. A bad file becomes a reject.
  void add(GivenItem item);
  /// Describes the items so far, for `spooled_source`.
  const std::string& listing() const { return listing_; }
  /// Lets the other members read this part.
  void commit() { file_.commit(/*durable=*/false); }

 private:
  const PackOptions& options_;
  AtomicFile file_;
  std::string listing_;
};

/// Joins the listings of all parts, in order. No items, a name that is given twice and a doubtful
/// label are each an `InputError`.
Source spooled_source(const PackOptions& options, const fs::path& folder,
                      std::vector<std::string> listings);

/// Reads an entry's bytes, from any thread, and checks that they are those that were written.
std::string read_spooled(const Source& source, int64_t entry);
/// The array that `read_spooled` gave the bytes of.
Array spooled_array(std::string bytes);

}  // namespace lockstep
