#pragma once

#include <cerrno>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"
#include "core/files.h"

/// Tells a fault of the machine from wrong input, by `errno`, and retries the faults that may pass.
/// Every function may be called from any thread, and may sleep for some seconds.
namespace lockstep {

/// The file system failed, which says nothing about the file's contents. The exit code is 1.
class FileSystemError : public Error {
 public:
  explicit FileSystemError(const std::string& message) : Error(message) {}
};

/// A fault that may pass, such as a stale handle or a timeout, and that has not yet been retried.
class TransientError : public FileSystemError {
 public:
  explicit TransientError(const std::string& message) : FileSystemError(message) {}
};

/// Whether this `errno` means that the path is wrong: missing, forbidden or of the wrong type.
bool errno_blames_input(int error);

/// Throws "`what`: the cause" as an `InputError`, a `TransientError` or a `FileSystemError`.
[[noreturn]] void fail_with_errno(int error, std::string_view what);
/// Calls `fail_with_errno` with the present `errno` and "cannot `verb` `path`".
[[noreturn]] void fail_on_path(std::string_view verb, const fs::path& path);

/// Sleeps before the next attempt, or throws a `FileSystemError` once `failures` are too many.
void back_off(const TransientError& error, int failures);

/// Runs `step` until it throws no `TransientError`, for about five seconds. The error that ends the
/// attempts is not transient, so nested uses do not multiply the wait.
template <class Step>
auto with_retries(const Step& step) {
  for (int failures = 1;; ++failures) {
    try {
      return step();
    } catch (const TransientError& error) {
      back_off(error, failures);
    }
  }
}

/// Makes a system call that is safe to repeat, with retries. A fault of the machine is thrown, so
/// the result is negative only where `errno` blames the input.
template <class Call>
auto retried_call(std::string_view verb, const fs::path& path, const Call& call) {
  return with_retries([&] {
    auto result = call();
    while (result < 0 && errno == EINTR) result = call();
    if (result < 0 && !errno_blames_input(errno)) fail_on_path(verb, path);
    return result;
  });
}

// Unlike their namesakes in std::filesystem, these retry, and never take a fault for absence.

/// Follows links, and returns `not_found` for a missing path and `none` for a forbidden one.
fs::file_type type_of_path(const fs::path& path);
bool path_exists(const fs::path& path);
/// Returns the sorted names in a folder. A folder that is missing or forbidden is an `InputError`.
std::vector<std::string> names_in_folder(const fs::path& folder);
/// Removes the file, if it is there.
void remove_file(const fs::path& file);
/// Replaces `to` atomically.
void rename_file(const fs::path& from, const fs::path& to);

}  // namespace lockstep
