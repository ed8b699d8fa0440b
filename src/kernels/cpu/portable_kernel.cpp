#include "kernels/cpu/kernel_set.h"

namespace lockstep::kernels {
namespace {

struct Portable {
  static constexpr int kVectorBytes = 16;
  static constexpr int kTileVectors = 2;
  static constexpr int64_t kBlockDepth = 256;
  static constexpr int64_t kBlockColumns = 192;
};

}  // namespace

constinit const KernelSet kPortable = make_kernel_set<Portable>("portable");

}  // namespace lockstep::kernels
