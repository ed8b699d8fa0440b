#include "store/store.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <fstream>
#include <mutex>

#include "core/file_system.h"
#include "core/log.h"
#include "core/text.h"
#include "store/shard.h"

namespace lockstep {
namespace {

/// All stores together may use half of the process's limit of files, since a run has sockets and
/// logs too. The soft limit is raised first, because Slurm passes on a login shell's 1,024, and
/// every sample from a closed shard costs an open on the metadata server.
size_t most_open_shards() {
  constexpr rlim_t kEnough = 131'072;
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  const rlimit raised{std::min(limit.rlim_max, kEnough), limit.rlim_max};
  if (raised.rlim_cur > limit.rlim_cur && ::setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  return std::min(limit.rlim_cur, kEnough) / 2;
}

// The limit of open files is the process's, so the count is process-wide too.
std::atomic<size_t> open_shards = 0;

/// The node's memory, or the job's limit if a control group sets one.
uint64_t memory_allowance() {
  auto bytes = static_cast<uint64_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool unified = line.starts_with("0::/");
    if (!unified && line.find(":memory:/") == std::string::npos) continue;
    for (fs::path group = line.substr(line.find('/') + 1);; group = group.parent_path()) {
      std::ifstream file(unified ? "/sys/fs/cgroup" / group / "memory.max"
                                 : "/sys/fs/cgroup/memory" / group / "memory.limit_in_bytes");
      if (uint64_t limit = 0; file >> limit) bytes = std::min(bytes, limit);
      if (group.empty()) break;
    }
  }
  return bytes;
}

}  // namespace

/// One shard file, mapped whole and read-only.
class ShardMapping {
 public:
  explicit ShardMapping(const InputFile& file) : size_(file.size()) {
    const int descriptor = retried_call(
        "read", file.path(), [&] { return ::open(file.path().c_str(), O_RDONLY | O_CLOEXEC); });
    if (descriptor >= 0) data_ = ::mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor, 0);
    const std::string cause = data_ == MAP_FAILED ? system_error_text() : "";
    if (descriptor >= 0) ::close(descriptor);
    if (data_ == MAP_FAILED) {
      fail("cannot map {}: {}; set cache = \"none\"", file.path().string(), cause);
    }
  }
  ShardMapping(const ShardMapping&) = delete;
  ShardMapping& operator=(const ShardMapping&) = delete;
  ~ShardMapping() { ::munmap(data_, size_); }

  const uint8_t* data() const { return static_cast<const uint8_t*>(data_); }

  /// Reads the file in. Returns false if the pages could not be locked, and so may be evicted.
  bool load() const {
    if (::mlock(data_, size_) == 0) return true;
    ::madvise(data_, size_, MADV_WILLNEED);
    const volatile uint8_t* bytes = data();
    for (uint64_t at = 0; at < size_; at += ShardLayout::kBlock) static_cast<void>(bytes[at]);
    return false;
  }

 private:
  void* data_ = MAP_FAILED;
  uint64_t size_;
};

/// The shards: all of them mapped, or a bounded number open.
class Store::Files {
 public:
  Files(const fs::path& folder, const Manifest& manifest, bool mapped)
      : folder_(folder), manifest_(manifest), open_(manifest.shards.size()) {
    for (const Manifest::Shard& shard : manifest.shards) {
      paths_.push_back(folder / shard.file);
      if (mapped) mappings_.emplace_back(*open_shard(folder, shard));
    }
  }

  Files(const Files&) = delete;
  Files& operator=(const Files&) = delete;
  ~Files() { open_shards -= by_age_.size(); }

  const std::deque<ShardMapping>& mappings() const { return mappings_; }

  /// Reads and verifies whole blocks from `first_block`.
  const uint8_t* read(uint32_t shard, uint64_t first_block, uint64_t size,
                      std::vector<uint8_t>& buffer) {
    const uint64_t start = ShardLayout::kBytesStart + (first_block * ShardLayout::kBlock);
    const uint64_t sums_start = ShardLayout{manifest_.shards[shard].bytes}.checksums_start() +
                                (first_block * sizeof(uint64_t));
    if (!mappings_.empty()) {
      const uint8_t* data = mappings_[shard].data();
      verify_blocks(paths_[shard], first_block, {data + start, size}, data + sums_start);
      return data + start;
    }
    const uint64_t sums_size = ShardLayout{size}.blocks() * sizeof(uint64_t);
    if (buffer.size() < size + sums_size) buffer.resize(size + sums_size);
    const std::shared_ptr<const InputFile> file = opened(shard);
    file->read(start, buffer.data(), size);
    file->read(sums_start, buffer.data() + size, sums_size);
    verify_blocks(paths_[shard], first_block, {buffer.data(), size}, buffer.data() + size);
    return buffer.data();
  }

 private:
  // Samples come from all shards evenly, so closing the oldest is as good as any other choice.
  std::shared_ptr<const InputFile> opened(uint32_t shard) {
    {
      const std::scoped_lock lock(mutex_);
      if (open_[shard]) return open_[shard];
    }
    // Files open and close outside the lock, since a network file system may take milliseconds.
    std::shared_ptr<const InputFile> file = open_shard(folder_, manifest_.shards[shard]);
    std::shared_ptr<const InputFile> closing;
    const std::scoped_lock lock(mutex_);
    if (open_[shard]) return file;
    if (open_shards >= most_open_ && by_age_.size() >= kFewestOpen) {
      closing = std::move(open_[by_age_.front()]);
      by_age_.pop_front();
    } else {
      ++open_shards;
    }
    by_age_.push_back(shard);
    return open_[shard] = file;
  }

  const fs::path& folder_;
  const Manifest& manifest_;
  std::vector<fs::path> paths_;
  std::deque<ShardMapping> mappings_;

  static constexpr size_t kFewestOpen = 2;
  const size_t most_open_ = most_open_shards();
  std::mutex mutex_;
  std::vector<std::shared_ptr<const InputFile>> open_;
  std::deque<uint32_t> by_age_;
};

Store::Store(fs::path folder, bool mapped)
    : folder_(std::move(folder)), manifest_(read_manifest(folder_)) {
  for (uint32_t shard = 0; shard < manifest_.shards.size(); ++shard) add_shard(shard);
  items_.shrink_to_fit();
  names_.shrink_to_fit();
  shapes_.shrink_to_fit();
  files_ = std::make_unique<Files>(folder_, manifest_, mapped);
}

Store::~Store() = default;

void Store::add_shard(uint32_t shard) {
  const Manifest::Shard& listed = manifest_.shards[shard];
  const ShardIndex index = read_shard_index(folder_, listed);
  for (size_t i = 0; i < index.names.size(); ++i) {
    const std::vector<int64_t>& dimensions = index.shapes[i];
    const bool is_file = element_size(index.encodings[i]) == 0;
    const bool fits_kind = kind() == StoreKind::kImage
                               ? dimensions.size() == 3 && dimensions[0] == 3 &&
                                     (is_file || index.encodings[i] == Encoding::kUint8)
                               : !is_file && (kind() == StoreKind::kArray ||
                                              (dimensions.size() == 2 && dimensions[0] == 1));
    const uint64_t end = i + 1 < index.names.size() ? index.offsets[i + 1] : listed.bytes;
    if (!fits_kind || index.offsets[i] + index.sizes[i] != end) {
      fail_input("{}: {} is no item of a store of kind \"{}\"; pack the store again",
                 (folder_ / listed.file).string(), index.names[i], name_of(kind()));
    }
    if (items_.empty() || !std::ranges::equal(shape(size() - 1), dimensions)) {
      shapes_.insert(shapes_.end(), dimensions.begin(), dimensions.end());
    }
    names_ += index.names[i];
    has_labels_ = has_labels_ || index.labels[i] != kNoLabel;
    items_.push_back({index.offsets[i], names_.size(), index.labels[i], shard,
                      static_cast<uint32_t>(shapes_.size() - dimensions.size()), index.peaks[i],
                      static_cast<uint8_t>(dimensions.size()), index.encodings[i]});
  }
}

std::string_view Store::name(int64_t item) const {
  const uint64_t start = item == 0 ? 0 : items_[item - 1].name_end;
  return std::string_view(names_).substr(start, items_[item].name_end - start);
}

std::vector<std::string_view> Store::names() const {
  std::vector<std::string_view> all(items_.size());
  for (int64_t item = 0; item < size(); ++item) all[item] = name(item);
  return all;
}

std::span<const int64_t> Store::shape(int64_t item) const {
  return std::span(shapes_).subspan(items_[item].shape_start, items_[item].axes);
}

uint64_t Store::byte_size(int64_t item) const {
  const Item& entry = items_[item];
  const bool is_last = item + 1 == size() || items_[item + 1].shard != entry.shard;
  return (is_last ? manifest_.shards[entry.shard].bytes : items_[item + 1].offset) - entry.offset;
}

std::span<const uint8_t> Store::read(int64_t item, uint64_t offset, uint64_t size,
                                     std::vector<uint8_t>& buffer) const {
  if (offset > byte_size(item) || size > byte_size(item) - offset) {
    fail("{} has no bytes {} to {}", name(item), offset, offset + size);
  }
  return read_from(items_[item], offset, size, buffer);
}

int64_t Store::neighbours(int64_t first, int64_t count, uint64_t bytes) const {
  int64_t end = first;
  while (end < first + count && items_[end].shard == items_[first].shard &&
         items_[end].offset + byte_size(end) - items_[first].offset <= bytes) {
    ++end;
  }
  return end - first;
}

std::span<const uint8_t> Store::read_neighbours(int64_t first, int64_t count,
                                                std::vector<uint8_t>& buffer) const {
  const int64_t last = first + count - 1;
  return read_from(items_[first], 0, items_[last].offset + byte_size(last) - items_[first].offset,
                   buffer);
}

std::span<const uint8_t> Store::read_from(const Item& entry, uint64_t offset, uint64_t size,
                                          std::vector<uint8_t>& buffer) const {
  if (size == 0) return {};
  const uint64_t start = entry.offset + offset;
  const uint64_t first_block = start / ShardLayout::kBlock;
  const uint64_t from = first_block * ShardLayout::kBlock;
  const uint64_t to = std::min(ShardLayout{start + size}.blocks() * ShardLayout::kBlock,
                               manifest_.shards[entry.shard].bytes);
  return {files_->read(entry.shard, first_block, to - from, buffer) + (start - from), size};
}

void Store::load_into_memory() const {
  if (files_->mappings().empty()) return;
  uint64_t bytes = 0;
  for (const Manifest::Shard& shard : manifest_.shards) bytes += shard.file_size;
  if (const uint64_t allowance = memory_allowance(); bytes > allowance / 10 * 9) {
    fail_input(
        "cache = \"memory\" needs {} for the store {}, but this job has {} on its node; ask for "
        "more memory, or set cache = \"none\"",
        format_bytes(static_cast<double>(bytes)), folder_.string(),
        format_bytes(static_cast<double>(allowance)));
  }
  bool locked = true;
  for (const ShardMapping& mapping : files_->mappings()) locked = mapping.load() && locked;
  if (!locked) {
    log::info(
        "{} is in memory, but `ulimit -l` is too low to lock it there: if memory runs short, parts "
        "will be read again",
        folder_.string());
  }
}

}  // namespace lockstep
