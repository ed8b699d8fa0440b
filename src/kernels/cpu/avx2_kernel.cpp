#include "kernels/cpu/kernel_set.h"

namespace lockstep::kernels {
namespace {

struct Avx2 {
  static constexpr int kVectorBytes = 32;
  static constexpr int kTileVectors = 2;
  static constexpr int64_t kBlockDepth = 256;
  static constexpr int64_t kBlockColumns = 192;
};

}  // namespace

constinit const KernelSet kAvx2 = make_kernel_set<Avx2>("avx2");

}  // namespace lockstep::kernels
