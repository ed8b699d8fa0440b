#include "media/zip_archive.h"

#include <algorithm>
#include <new>

#include "core/error.h"

namespace lockstep {

ZipArchive::ZipArchive(const fs::path& file) : file_(file) {
  zip_source_t* source = zip_source_function_create(serve, this, nullptr);
  if (source == nullptr) throw std::bad_alloc();
  archive_.reset(zip_open_from_source(source, ZIP_RDONLY, nullptr));
  if (!archive_) zip_source_free(source);
  throw_read_failure();
  if (!archive_) fail_input("truncated or damaged: its zip directory cannot be read");
}

void ZipArchive::throw_read_failure() const {
  if (failure_) std::rethrow_exception(failure_);
}

// An exception must not pass through the library's C frames.
zip_int64_t ZipArchive::read(void* data, uint64_t size) {
  size = std::min(size, file_.size() - position_);
  try {
    file_.read(position_, data, size);
  } catch (...) {
    failure_ = std::current_exception();
    zip_error_set(&error_, ZIP_ER_READ, 0);
    return -1;
  }
  position_ += size;
  return static_cast<zip_int64_t>(size);
}

zip_int64_t ZipArchive::serve(void* self, void* data, zip_uint64_t size, zip_source_cmd_t command) {
  auto& zip = *static_cast<ZipArchive*>(self);
  switch (command) {
    case ZIP_SOURCE_SUPPORTS:
      return ZIP_SOURCE_SUPPORTS_SEEKABLE;
    case ZIP_SOURCE_OPEN:
      zip.position_ = 0;
      return 0;
    case ZIP_SOURCE_READ:
      return zip.read(data, size);
    case ZIP_SOURCE_SEEK: {
      const zip_int64_t to =
          zip_source_seek_compute_offset(zip.position_, zip.file_.size(), data, size, &zip.error_);
      if (to < 0) return -1;
      zip.position_ = to;
      return 0;
    }
    case ZIP_SOURCE_TELL:
      return static_cast<zip_int64_t>(zip.position_);
    case ZIP_SOURCE_STAT: {
      auto* status = static_cast<zip_stat_t*>(data);
      zip_stat_init(status);
      status->size = zip.file_.size();
      status->valid = ZIP_STAT_SIZE;
      return sizeof(zip_stat_t);
    }
    case ZIP_SOURCE_ERROR:
      return zip_error_to_data(&zip.error_, data, size);
    default:  // Closing and freeing need nothing.
      return 0;
  }
}

}  // namespace lockstep
