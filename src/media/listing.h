#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/files.h"

namespace lockstep {

struct ListedFile {
  std::string name;  ///< The path below the folder.
  int64_t size = 0;
  int64_t modified = 0;  ///< Nanoseconds since 1970.
  std::string problem;   ///< Why it cannot be read (a broken link, a closed folder), or empty.
};

struct Listing {
  std::vector<ListedFile> files;  ///< Sorted by the bytes of their names.
  int64_t skipped = 0;            ///< Hidden entries, pipes and the like, and folders met again.
};

/// Every file below `folder`, but for those whose name, or folder's name, starts with a dot.
/// Links are followed. A folder is entered once, by its real name if that is below `folder`, so
/// loops end. `leave_out` is not entered. A `folder` that cannot be read is an `InputError`.
Listing list_folder(const fs::path& folder, const fs::path& leave_out = {});

/// One file, under its own name alone.
ListedFile describe_file(const fs::path& file);

}  // namespace lockstep
