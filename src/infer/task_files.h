#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/task.h"
#include "store/store.h"

namespace lockstep {

/// One file, or one item of a store, that a task reads.
struct TaskFile {
  fs::path path;     ///< The file; empty for an item of a store.
  std::string name;  ///< What its results are called: its path below the folder, less extension.
  std::shared_ptr<const Store> store;
  int64_t item = 0;

  /// Names it for a message.
  std::string describe() const;
  /// Reads all of it, and hashes what a result depends on.
  uint64_t hash_contents() const;
};

/// Lists what holds the input's kind at `path`, which is a file, a folder or a store. A folder's
/// file is passed over if `is_left_out` holds for its path below the folder. Throws `InputError`.
std::vector<TaskFile> list_task_files(const fs::path& path, const InputSpec& input,
                                      const std::function<bool(const fs::path&)>& is_left_out);

/// Turns any text into a relative path that stays below its folder, hides nothing and is short
/// enough for a file system. An ordinary name stays as it is. Two texts may give the same path.
std::string safe_result_name(std::string_view name);

}  // namespace lockstep
