#pragma once

// MPI's C++ bindings would need a library of their own.
#define OMPI_SKIP_MPICXX 1
#define MPICH_SKIP_MPICXX 1
#include <mpi.h>

#include <array>
#include <cstddef>
#include <vector>

#include "core/error.h"

namespace lockstep {

inline void check_mpi(int result) {
  if (result == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  fail("MPI failed: {}", text.data());
}

/// Starts to send less than 2 GiB. Nothing at all is sent for no bytes.
inline void send_bytes(const std::byte* data, size_t bytes, int peer, int tag, MPI_Comm comm,
                       std::vector<MPI_Request>& requests) {
  if (bytes == 0) return;
  check_mpi(MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, peer, tag, comm,
                      &requests.emplace_back()));
}

inline void receive_bytes(std::byte* data, size_t bytes, int peer, int tag, MPI_Comm comm,
                          std::vector<MPI_Request>& requests) {
  if (bytes == 0) return;
  check_mpi(MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, peer, tag, comm,
                      &requests.emplace_back()));
}

/// Moves the requests along, and says whether all are complete. Never blocks.
inline bool all_complete(std::vector<MPI_Request>& requests) {
  if (requests.empty()) return true;
  int complete = 0;
  check_mpi(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &complete,
                        MPI_STATUSES_IGNORE));
  if (complete != 0) requests.clear();
  return complete != 0;
}

}  // namespace lockstep
