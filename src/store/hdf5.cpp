#include "store/hdf5.h"

#include <charconv>

#include "core/file_system.h"

namespace lockstep {
namespace {

// HDF5's state is process-wide, so its lock is too.
std::recursive_mutex& hdf5_mutex() {
  // HDF5's exit handler crashes on a file that could not be closed, as on a full disk.
  [[maybe_unused]] static const herr_t no_exit_handler = H5dont_atexit();
  static std::recursive_mutex mutex;
  return mutex;
}

}  // namespace

Hdf5Lock::Hdf5Lock() : guard_(hdf5_mutex()) {
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);  // Each thread has its own setting.
}

std::string hdf5_error_text() {
  std::string text = "HDF5 gave no reason";
  const auto keep_deepest = [](unsigned depth, const H5E_error2_t* error, void* out) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(out) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_deepest, &text);
  // A failed system call comes with a page of details, of which one is of use.
  constexpr std::string_view kCause = "error message = '";
  const size_t cause = text.find(kCause);
  if (cause == std::string::npos) return text;
  const size_t start = cause + kCause.size();
  return text.substr(start, text.find('\'', start) - start);
}

// HDF5 keeps the `errno` of a failed system call only in its record of the failure, after the
// file's name.
int hdf5_machine_fault() {
  int fault = 0;
  const auto keep_fault = [](unsigned /*depth*/, const H5E_error2_t* error, void* out) -> herr_t {
    constexpr std::string_view kField = ", errno = ";
    const std::string_view text = error->desc != nullptr ? error->desc : "";
    const size_t field = text.rfind(kField);
    if (field == std::string_view::npos) return 0;
    int number = 0;
    std::from_chars(text.data() + field + kField.size(), text.data() + text.size(), number);
    if (number != 0 && !errno_blames_input(number)) *static_cast<int*>(out) = number;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_DOWNWARD, keep_fault, &fault);
  return fault;
}

hid_t hdf5_checked(hid_t result) {
  if (result >= 0) return result;
  if (const int fault = hdf5_machine_fault()) fail_with_errno(fault, "the file system failed");
  throw Error(hdf5_error_text());
}

Hdf5Id hdf5_unlocked_access() {
  Hdf5Id access(H5Pcreate(H5P_FILE_ACCESS));
  hdf5_checked(H5Pset_file_locking(access, false, true));
  return access;
}

}  // namespace lockstep
