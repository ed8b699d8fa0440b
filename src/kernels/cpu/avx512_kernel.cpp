#include "kernels/cpu/kernel_set.h"

namespace lockstep::kernels {
namespace {

struct Avx512 {
  static constexpr int kVectorBytes = 64;
  static constexpr int kTileVectors = 4;
  static constexpr int64_t kBlockDepth = 384;
  static constexpr int64_t kBlockColumns = 384;
};

}  // namespace

constinit const KernelSet kAvx512 = make_kernel_set<Avx512>("avx512");

}  // namespace lockstep::kernels
