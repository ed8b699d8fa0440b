#include "store/shard_files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>

#include "core/file_system.h"
#include "core/log.h"
#include "core/text.h"
#include "store/shard.h"

namespace lockstep {
namespace {

constexpr size_t kFewestOpenShards = 2;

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

ShardFiles::ShardFiles(fs::path folder, std::span<const Manifest::Shard> shards, bool mapped)
    : folder_(std::move(folder)),
      shards_(shards),
      most_open_(most_open_shards()),
      open_(shards.size()) {
  // A missing or foreign shard is found now, and not at the step that first needs it.
  for (const Manifest::Shard& shard : shards) {
    paths_.push_back(folder_ / shard.file);
    const std::unique_ptr<InputFile> file = open_shard(folder_, shard);
    if (mapped) mappings_.push_back(std::make_unique<ShardMapping>(*file));
  }
}

ShardFiles::~ShardFiles() {
  open_shards -= by_age_.size();
}

std::span<const uint8_t> ShardFiles::read(size_t shard, uint64_t start, uint64_t size,
                                          std::vector<uint8_t>& buffer) {
  if (size == 0) return {};
  const ShardLayout layout{shards_[shard].bytes};
  const uint64_t first_block = start / ShardLayout::kBlock;
  const uint64_t from = first_block * ShardLayout::kBlock;
  const uint64_t whole =
      std::min(ShardLayout{start + size}.blocks() * ShardLayout::kBlock, layout.bytes) - from;
  const uint64_t sums_start = layout.checksums_start() + (first_block * sizeof(uint64_t));
  if (!mappings_.empty()) {
    const uint8_t* data = mappings_[shard]->data();
    verify_blocks(paths_[shard], first_block, {data + ShardLayout::kBytesStart + from, whole},
                  data + sums_start);
    return {data + ShardLayout::kBytesStart + start, size};
  }
  const uint64_t sums_size = ShardLayout{whole}.blocks() * sizeof(uint64_t);
  if (buffer.size() < whole + sums_size) buffer.resize(whole + sums_size);
  const std::shared_ptr<const InputFile> file = opened(shard);
  file->read(ShardLayout::kBytesStart + from, buffer.data(), whole);
  file->read(sums_start, buffer.data() + whole, sums_size);
  verify_blocks(paths_[shard], first_block, {buffer.data(), whole}, buffer.data() + whole);
  return {buffer.data() + (start - from), size};
}

// Samples come from all shards evenly, so closing the oldest is as good as any other choice.
std::shared_ptr<const InputFile> ShardFiles::opened(size_t shard) {
  {
    const std::scoped_lock lock(mutex_);
    if (open_[shard]) return open_[shard];
  }
  // Files open and close outside the lock, since a network file system may take milliseconds.
  std::shared_ptr<const InputFile> file = open_shard(folder_, shards_[shard]);
  std::shared_ptr<const InputFile> closing;
  const std::scoped_lock lock(mutex_);
  if (open_[shard]) return file;
  if (open_shards >= most_open_ && by_age_.size() >= kFewestOpenShards) {
    closing = std::move(open_[by_age_.front()]);
    by_age_.pop_front();
  } else {
    ++open_shards;
  }
  by_age_.push_back(shard);
  return open_[shard] = file;
}

void ShardFiles::load_into_memory() const {
  if (mappings_.empty()) return;
  uint64_t bytes = 0;
  for (const Manifest::Shard& shard : shards_) bytes += shard.file_size;
  if (const uint64_t allowance = memory_allowance(); bytes > allowance / 10 * 9) {
    fail_input(
        "cache = \"memory\" needs {} for the store {}, but this job has {} on its node; ask for "
        "more memory, or set cache = \"none\"",
        format_bytes(static_cast<double>(bytes)), folder_.string(),
        format_bytes(static_cast<double>(allowance)));
  }
  bool locked = true;
  for (const auto& mapping : mappings_) locked = mapping->load() && locked;
  if (!locked) {
    log::info(
        "{} is in memory, but `ulimit -l` is too low to lock it there: if memory runs short, parts "
        "will be read again",
        folder_.string());
  }
}

}  // namespace lockstep
