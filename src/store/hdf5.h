#pragma once

#include <hdf5.h>

#include <mutex>
#include <string>
#include <utility>

namespace lockstep {

/// This lock is held around every use of HDF5, whose default build is not thread-safe. It nests,
/// and turns off the library's error dumps.
class Hdf5Lock {
 public:
  Hdf5Lock();

 private:
  std::lock_guard<std::recursive_mutex> guard_;
};

/// Why the last call failed, in HDF5's words.
std::string hdf5_error_text();

/// The `errno` with which the file system failed the last call, or 0 if it did not.
int hdf5_machine_fault();

/// Returns `result` unless it is negative. Then it throws a `FileSystemError`, transient or not,
/// for a fault of the machine, and otherwise an `Error` with HDF5's reason.
hid_t hdf5_checked(hid_t result);

/// Owns an identifier of any class. It must not outlive the lock.
class Hdf5Id {
 public:
  /// Throws as `hdf5_checked` does.
  explicit Hdf5Id(hid_t id) : id_(hdf5_checked(id)) {}
  Hdf5Id(Hdf5Id&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  Hdf5Id& operator=(Hdf5Id&&) = delete;
  ~Hdf5Id() {
    if (id_ >= 0) H5Idec_ref(id_);
  }

  operator hid_t() const { return id_; }  // NOLINT(google-explicit-constructor)
  /// Closes it now, and throws if that fails, as closing a file on a full disk does.
  void close() { hdf5_checked(H5Idec_ref(std::exchange(id_, H5I_INVALID_HID))); }

 private:
  hid_t id_;
};

/// Returns the properties of file access without locks, which fail on many cluster file systems.
Hdf5Id hdf5_unlocked_access();

}  // namespace lockstep
