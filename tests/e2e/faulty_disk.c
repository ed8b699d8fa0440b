// Preloaded, it makes system calls fail as a network file system's do.
//
// DISK_CALL names the call and DISK_PATH a part of the file's path. After DISK_SKIP such calls, the
// next DISK_TIMES fail with DISK_ERRNO, and each failure adds a byte to the file DISK_LOG. A
// descriptor whose read has failed stays stale. The call "change" stands for rename, link and
// unlink, and an errno of 0 kills the process.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static int stale = -1;

static int fails(const char* call, const char* path) {
  static int calls;
  if (strcmp(call, getenv("DISK_CALL")) != 0 || !strstr(path, getenv("DISK_PATH"))) return 0;
  const int number = __atomic_fetch_add(&calls, 1, __ATOMIC_SEQ_CST) - atoi(getenv("DISK_SKIP"));
  if (number < 0 || number >= atoi(getenv("DISK_TIMES"))) return 0;
  const long log =
      syscall(SYS_openat, AT_FDCWD, getenv("DISK_LOG"), O_WRONLY | O_CREAT | O_APPEND, 0666);
  syscall(SYS_write, log, "x", 1);
  syscall(SYS_close, log);
  errno = atoi(getenv("DISK_ERRNO"));
  if (errno == 0) raise(SIGKILL);
  return 1;
}

static int fails_on(const char* call, int descriptor) {
  if (strcmp(call, getenv("DISK_CALL")) != 0) return 0;
  char link[32];
  char path[4096] = "";
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  return readlink(link, path, sizeof path - 1) > 0 && fails(call, path);
}

static int read_fails(int descriptor) {
  if (descriptor == stale) {
    errno = ESTALE;
  } else if (fails_on("read", descriptor)) {
    stale = descriptor;
  }
  return descriptor == stale;
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = va_arg(rest, int);
  va_end(rest);
  return fails("open", path) ? -1 : (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
int open64(const char* path, int flags, ...) __attribute__((alias("open")));

int close(int descriptor) {
  if (descriptor == stale) stale = -1;
  return (int)syscall(SYS_close, descriptor);
}

int dup3(int from, int to, int flags) {
  if (to == stale) stale = -1;
  return (int)syscall(SYS_dup3, from, to, flags);
}

ssize_t pread(int descriptor, void* data, size_t size, off_t offset) {
  return read_fails(descriptor) ? -1 : syscall(SYS_pread64, descriptor, data, size, offset);
}
ssize_t pread64(int descriptor, void* data, size_t size, off_t offset)
    __attribute__((alias("pread")));

ssize_t read(int descriptor, void* data, size_t size) {
  return read_fails(descriptor) ? -1 : syscall(SYS_read, descriptor, data, size);
}

int fsync(int descriptor) {
  return fails_on("fsync", descriptor) ? -1 : (int)syscall(SYS_fsync, descriptor);
}

#define FAULTY(type, name, call, failure, path, parameters, arguments) \
  type name parameters {                                               \
    if (fails(call, path)) return failure;                             \
    return ((type(*) parameters)dlsym(RTLD_NEXT, #name))arguments;     \
  }

// clang-format off
FAULTY(void*, opendir, "opendir", NULL, path, (const char* path), (path))
FAULTY(int, __xstat, "stat", -1, path, (int v, const char* path, void* out), (v, path, out))
FAULTY(int, __lxstat, "stat", -1, path, (int v, const char* path, void* out), (v, path, out))
FAULTY(int, stat, "stat", -1, path, (const char* path, struct stat* out), (path, out))
FAULTY(int, lstat, "stat", -1, path, (const char* path, struct stat* out), (path, out))
FAULTY(FILE*, fopen, "open", NULL, path, (const char* path, const char* mode), (path, mode))
FAULTY(int, rename, "change", -1, to, (const char* from, const char* to), (from, to))
FAULTY(int, link, "change", -1, to, (const char* from, const char* to), (from, to))
FAULTY(int, unlink, "change", -1, path, (const char* path), (path))
// clang-format on
