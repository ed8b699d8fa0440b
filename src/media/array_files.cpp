// NPY and IDX are both a short header and then the numbers, in a plain, gzipped or zipped stream.

#include <fmt/ranges.h>
#include <zip.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "core/file_system.h"
#include "core/shape_limits.h"
#include "core/text.h"
#include "media/array.h"
#include "media/bytes.h"
#include "media/zip_archive.h"

namespace lockstep {
namespace {

class ByteStream {
 public:
  virtual ~ByteStream() = default;
  /// Returns an upper bound on the stream's size.
  virtual uint64_t size_bound() const = 0;
  virtual void read(uint64_t offset, char* out, uint64_t size) = 0;
  /// Checks the stream's checksum, once the last number has been read.
  virtual void verify() {}

  std::string text(uint64_t offset, uint64_t size) {
    if (offset + size > size_bound()) fail_input("truncated: the file ends inside its header");
    std::string bytes(size, '\0');
    read(offset, bytes.data(), size);
    return bytes;
  }
};

class PlainStream : public ByteStream {
 public:
  explicit PlainStream(const fs::path& file) : file_(file) {}
  uint64_t size_bound() const override { return file_.size(); }
  void read(uint64_t offset, char* out, uint64_t size) override { file_.read(offset, out, size); }

 private:
  InputFile file_;
};

// A compressed stream can only move forwards. It starts again to go back, and after a fault.
class CompressedStream : public ByteStream {
 public:
  void read(uint64_t offset, char* out, uint64_t size) override {
    from(offset, [&] {
      while (position_ < offset + size) {
        advance(out + (position_ - offset), std::min(offset + size - position_, kStep));
      }
    });
  }

  // The checksum is compared on reading past the end.
  void verify() override {
    char extra = 0;
    from(position_, [&] { position_ += next(&extra, 1); });
  }

 protected:
  /// Goes back to the start, which also recovers from a `TransientError`.
  virtual void rewind() = 0;
  /// Reads up to `size` bytes and returns their number, which is 0 at the end.
  virtual uint64_t next(char* out, uint64_t size) = 0;

 private:
  static constexpr uint64_t kStep = 1U << 20U;

  template <class Step>
  void from(uint64_t offset, const Step& step) {
    bool has_failed = false;
    with_retries([&] {
      if (std::exchange(has_failed, true) || offset < position_) {
        rewind();
        position_ = 0;
      }
      std::string skipped(std::min(offset - position_, kStep), '\0');
      while (position_ < offset) advance(skipped.data(), std::min(offset - position_, kStep));
      step();
    });
  }

  void advance(char* out, uint64_t size) {
    const uint64_t got = next(out, size);
    if (got == 0) fail_input("truncated: it unpacks to only {} bytes", position_);
    position_ += got;
  }

  uint64_t position_ = 0;
};

class GzipStream final : public CompressedStream {
 public:
  GzipStream(fs::path path, uint64_t size) : path_(std::move(path)), size_(size) {
    with_retries([&] { rewind(); });
  }
  uint64_t size_bound() const override { return size_ * kMaxDeflateRatio; }

 private:
  void rewind() override {
    file_.reset();
    file_.reset(gzopen(path_.c_str(), "rbe"));
    if (!file_) fail_on_path("read", path_);
  }

  uint64_t next(char* out, uint64_t size) override {
    const int got = gzread(file_.get(), out, size);
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) fail_on_path("read", path_);
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    if (status == Z_BUF_ERROR) fail_input("truncated: its gzip stream has no end");
    if (status != Z_OK) fail_input("damaged: its gzip stream fails its check");
    return got;
  }

  fs::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_{nullptr, gzclose};
  uint64_t size_;
};

class ZipStream final : public CompressedStream {
 public:
  ZipStream(const fs::path& file, uint64_t size, const std::string& key) : archive_(file) {
    constexpr std::string_view kSuffix = ".npy";
    std::vector<std::string> keys;
    std::vector<zip_stat_t> members;
    for (zip_int64_t i = 0; i < zip_get_num_entries(archive_.get(), 0); ++i) {
      zip_stat_t member{};
      if (zip_stat_index(archive_.get(), i, 0, &member) != 0) continue;
      const std::string_view name = member.name;
      if (!name.ends_with(kSuffix)) continue;
      keys.emplace_back(name.substr(0, name.size() - kSuffix.size()));
      members.push_back(member);
    }
    const zip_stat_t& chosen = members[choose_array(keys, key)];
    index_ = chosen.index;
    size_ = std::min<uint64_t>(chosen.size, size * kMaxDeflateRatio);
    rewind();
  }
  uint64_t size_bound() const override { return size_; }

 private:
  void rewind() override {
    member_.reset(zip_fopen_index(archive_.get(), index_, 0));
    archive_.throw_read_failure();
    if (!member_) fail_input("damaged or unsupported: {}", zip_strerror(archive_.get()));
  }

  uint64_t next(char* out, uint64_t size) override {
    const zip_int64_t got = zip_fread(member_.get(), out, size);
    archive_.throw_read_failure();
    if (got < 0) fail_input("damaged: {}", zip_file_strerror(member_.get()));
    return got;
  }

  ZipArchive archive_;
  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> member_{nullptr, zip_fclose};
  uint64_t index_ = 0;
  uint64_t size_ = 0;
};

struct ArrayHeader {
  ElementType type = ElementType::kUInt8;
  std::vector<int64_t> shape;
  uint64_t size = 0;  // The header's size in bytes.
  bool big_endian = false;
  bool column_major = false;
};

// Returns what follows `key` in an NPY header, which is a Python dictionary.
std::string_view npy_field(std::string_view header, std::string_view key) {
  const size_t name = header.find(key);
  const size_t start =
      name == std::string_view::npos ? name : header.find_first_not_of("'\": ", name + key.size());
  if (start == std::string_view::npos) fail_input("damaged: its header has no '{}'", key);
  return header.substr(start);
}

std::vector<int64_t> parse_npy_shape(std::string_view text) {
  std::vector<int64_t> shape;
  // Python 2 wrote an L after long integers.
  for (size_t at = 0; (at = text.find_first_not_of("(, L", at)) < text.size();) {
    if (text[at] == ')') return shape;
    int64_t size = 0;
    const auto [end, error] = std::from_chars(&text[at], text.data() + text.size(), size);
    if (error != std::errc() || size < 0 || shape.size() == kMaxAxes) break;
    shape.push_back(size);
    at = end - text.data();
  }
  fail_input("damaged: the shape in its header cannot be read");
}

ArrayHeader read_npy_header(ByteStream& stream) {
  constexpr uint64_t kMaxHeader = 1U << 20U;
  const std::string start = stream.text(0, 12);
  if (!start.starts_with("\x93NUMPY") || start[6] < 1 || start[6] > 3) {
    fail_input("damaged or unsupported: it is not NPY of version 1 to 3");
  }
  const uint64_t preamble = start[6] == 1 ? 10 : 12;
  const uint64_t length = little_at(start, 8, preamble - 8);
  if (length < 2 || length > kMaxHeader) fail_input("damaged: its header has {} bytes", length);
  const std::string text = start.substr(preamble) + stream.text(12, preamble + length - 12);

  std::string_view code = npy_field(text, "descr");
  if (code.starts_with('[')) fail_input("unsupported: it holds records, not plain numbers");
  code = code.substr(0, code.find_first_of("'\""));
  const auto type = element_type_coded(code.substr(code.find_first_of("<>|=") + 1));
  if (!type) {
    fail_input("unsupported: its type is '{}', not booleans, integers or floats of up to 64 bits",
               code.substr(0, 20));
  }
  return {.type = *type,
          .shape = parse_npy_shape(npy_field(text, "shape")),
          .size = preamble + length,
          .big_endian = code.starts_with('>'),
          .column_major = npy_field(text, "fortran_order").starts_with("True")};
}

ArrayHeader read_idx_header(ByteStream& stream) {
  using enum ElementType;
  // IDX's type codes start at 8 and skip 10. Sniffing has checked the code.
  constexpr std::array kTypes = {kUInt8, kInt8, kInt8, kInt16, kInt32, kFloat32, kFloat64};
  const std::string start = stream.text(0, 4);
  const std::string sizes = stream.text(4, 4 * big_at(start, 3, 1));
  ArrayHeader header{
      .type = kTypes.at(big_at(start, 2, 1) - 8), .size = 4 + sizes.size(), .big_endian = true};
  for (size_t at = 0; at < sizes.size(); at += 4) {
    header.shape.push_back(static_cast<int64_t>(big_at(sizes, at, 4)));
  }
  return header;
}

class StreamArrayReader : public ArrayReader {
 public:
  StreamArrayReader(std::unique_ptr<ByteStream> stream, Format format)
      : stream_(std::move(stream)),
        header_(format == Format::kIdx ? read_idx_header(*stream_) : read_npy_header(*stream_)),
        bytes_(array_bytes(header_.type, header_.shape)) {
    type_ = header_.type;
    shape_ = header_.shape;
    if (header_.size + bytes_ > stream_->size_bound()) {
      fail_input("truncated: its header states {} of shape [{}], which is {}, more than it holds",
                 element_name(type_), fmt::join(shape_, ", "), format_bytes(bytes_));
    }
  }

 private:
  void fill(int64_t first, int64_t count, char* out, const DecodeLimits& limits) override {
    const int64_t rows = shape_.empty() ? 1 : shape_[0];
    const int64_t row_size = bytes_ / rows;
    if (header_.column_major && shape_.size() > 1) {
      gather_rows(first, count * row_size, out, limits);
    } else {
      stream_->read(header_.size + (first * row_size), out, count * row_size);
      if (first + count == rows) stream_->verify();
    }
    const int64_t size = element_size(type_);
    for (int64_t at = 0; header_.big_endian && size > 1 && at < count * row_size; at += size) {
      std::reverse(out + at, out + at + size);
    }
  }

  // In Fortran order a row is spread over the whole file, which is therefore kept.
  void gather_rows(int64_t first, int64_t bytes, char* out, const DecodeLimits& limits) {
    if (whole_.empty()) {
      check_byte_limit("in Fortran order it is read whole, which takes", bytes_, limits);
      whole_ = stream_->text(header_.size, bytes_);
      stream_->verify();
    }
    const int64_t size = element_size(type_);
    std::vector<int64_t> strides(shape_.size(), size);
    for (size_t d = 1; d < shape_.size(); ++d) strides[d] = strides[d - 1] * shape_[d - 1];
    std::vector<int64_t> index(shape_.size());
    int64_t from = first * size;
    for (int64_t to = 0; to < bytes; to += size) {
      std::memcpy(out + to, &whole_[from], size);
      size_t d = shape_.size() - 1;
      for (; d > 0 && ++index[d] == shape_[d]; --d) {
        from -= (shape_[d] - 1) * strides[d];
        index[d] = 0;
      }
      from += strides[d];
    }
  }

  std::unique_ptr<ByteStream> stream_;
  ArrayHeader header_;
  int64_t bytes_;
  std::string whole_;
};

}  // namespace

std::unique_ptr<ArrayReader> open_array(const fs::path& file, const std::string& key) {
  const InputFile input(file);
  if (input.size() == 0) fail_input("empty: the file has no bytes");
  const Format format = sniff_format(input);
  if (format != Format::kNpy && format != Format::kNpz && format != Format::kIdx) {
    fail_input("unsupported: its format is {}, not NPY, NPZ or IDX", format_name(format));
  }
  char first = 0;
  input.read(0, &first, 1);
  std::unique_ptr<ByteStream> stream;
  if (format == Format::kNpz) {
    stream = std::make_unique<ZipStream>(file, input.size(), key);
  } else if (first == '\x1f') {
    stream = std::make_unique<GzipStream>(file, input.size());
  } else {
    stream = std::make_unique<PlainStream>(file);
  }
  return std::make_unique<StreamArrayReader>(std::move(stream), format);
}

}  // namespace lockstep
