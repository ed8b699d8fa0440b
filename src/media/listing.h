#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "core/files.h"

namespace lockstep {

struct ListedFile {
  std::string name;  ///< The path below the folder.
  int64_t size = 0;
  int64_t modified = 0;  ///< The time of last change, in nanoseconds since 1970.
  std::string problem;   ///< Why the file cannot be read, such as a broken link, or empty.
};

struct Listing {
  std::vector<ListedFile> files;  ///< The files, sorted by the bytes of their names.
  int64_t skipped = 0;  ///< The count of hidden entries, special files and folders met again.
};

/// Lists every file below `folder`, except those whose name, or folder's name, starts with a dot.
/// Links are followed. A folder is entered once, by its real name if that is below `folder`, so
/// loops end. `leave_out` is not entered. A `folder` that cannot be read is an `InputError`.
Listing list_folder(const fs::path& folder, const fs::path& leave_out = {});

/// Describes one file, whose `name` has no folder.
ListedFile describe_file(const fs::path& file);

}  // namespace lockstep
