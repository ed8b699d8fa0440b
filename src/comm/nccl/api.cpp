#include "comm/nccl/api.h"

#include "core/error.h"
#include "device/shared_library.h"

namespace lockstep::nccl {
namespace {

Api load_api() {
  const SharedLibrary library("libnccl.so.2");
  Api api{};
  library.bind(api.version, "ncclGetVersion");
  library.bind(api.error_string, "ncclGetErrorString");
  library.bind(api.last_error, "ncclGetLastError");
  library.bind(api.unique_id, "ncclGetUniqueId");
  library.bind(api.init_rank, "ncclCommInitRank");
  library.bind(api.async_error, "ncclCommGetAsyncError");
  library.bind(api.destroy, "ncclCommDestroy");
  library.bind(api.abort, "ncclCommAbort");
  library.bind(api.group_start, "ncclGroupStart");
  library.bind(api.group_end, "ncclGroupEnd");
  library.bind(api.all_reduce, "ncclAllReduce");
  library.bind(api.reduce, "ncclReduce");
  library.bind(api.broadcast, "ncclBroadcast");
  library.bind(api.all_gather, "ncclAllGather");
  library.bind(api.send, "ncclSend");
  library.bind(api.receive, "ncclRecv");
  return api;
}

}  // namespace

const Api& api() {
  static const Api loaded = load_api();
  return loaded;
}

void check(Result result) {
  if (result == kSuccess) return;
  const std::string detail = api().last_error(nullptr);
  fail("NCCL failed: {}{}{}; NCCL_DEBUG=WARN shows more", api().error_string(result),
       detail.empty() ? "" : ": ", detail);
}

std::string describe_version() {
  try {
    int version = 0;
    check(api().version(&version));
    return fmt::format("{}.{}.{}", version / 10000, version % 10000 / 100, version % 100);
  } catch (const Error& error) {
    return fmt::format("none: {}", error.what());
  }
}

}  // namespace lockstep::nccl
