#include <cstring>
#include <type_traits>

#include "store/pack/source.h"

namespace lockstep {
namespace {

// Writes values as bytes, or reads them back. The members of a group run the same program.
class SourceBytes {
 public:
  SourceBytes(std::string& bytes, bool is_reading) : bytes_(bytes), is_reading_(is_reading) {}

  template <class... Values>
  void operator()(Values&... values) {
    (visit(values), ...);
  }

 private:
  void visit_bytes(void* data, size_t size) {
    if (is_reading_) {
      std::memcpy(data, &bytes_[done_], size);
      done_ += size;
    } else {
      bytes_.append(static_cast<const char*>(data), size);
    }
  }

  template <class Sequence>
  void visit_size(Sequence& sequence) {
    size_t size = sequence.size();
    visit(size);
    sequence.resize(size);
  }

  template <class Plain>
    requires std::is_trivially_copyable_v<Plain>
  void visit(Plain& value) {
    visit_bytes(&value, sizeof(value));
  }
  void visit(std::string& text) {
    visit_size(text);
    visit_bytes(text.data(), text.size());
  }
  template <class Element>
  void visit(std::vector<Element>& elements) {
    visit_size(elements);
    for (Element& element : elements) visit(element);
  }
  void visit(FilePart& part) {
    (*this)(part.name, part.offset, part.duration, part.start, part.size, part.problem);
  }
  void visit(SourceFile& file) {
    (*this)(file.name, file.size, file.modified, file.problem, file.place_in_list, file.path,
            file.is_chosen, file.is_tar, file.parts);
  }

  std::string& bytes_;
  bool is_reading_;
  size_t done_ = 0;
};

void visit_source(Source& source, SourceBytes visit) {
  visit(source.files);
  source.records.visit_members(visit);
}

}  // namespace

void broadcast_source(Source& source, const PackGroup& group) {
  if (group.size == 1 || group.independent) return;
  std::string bytes;
  if (group.leads()) visit_source(source, {bytes, /*is_reading=*/false});
  constexpr size_t kPiece = size_t{1} << 28U;  // MPI counts bytes in an int.
  for (size_t done = 0;; done += kPiece) {
    const std::string piece = group.broadcast(group.leads() ? bytes.substr(done, kPiece) : "");
    if (!group.leads()) bytes += piece;
    if (piece.size() < kPiece) break;
  }
  if (!group.leads()) visit_source(source, {bytes, /*is_reading=*/true});
}

}  // namespace lockstep
