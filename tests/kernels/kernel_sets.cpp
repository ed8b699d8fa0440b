#include "kernels/kernel_sets.h"

#include "kernels/cpu/kernel_set.h"

namespace lockstep::testing {
namespace {

struct WideVectors {
  static constexpr int kVectorBytes = 64;
  static constexpr int kTileVectors = 4;
  static constexpr int64_t kBlockDepth = 128;  // Small tests then have several blocks.
  static constexpr int64_t kBlockColumns = 128;
};

}  // namespace

std::vector<const kernels::KernelSet*> tested_kernel_sets() {
  static constexpr auto kWide = kernels::make_kernel_set<WideVectors>("wide");
  auto sets = usable_kernel_sets();
  sets.push_back(&kWide);
  return sets;
}

}  // namespace lockstep::testing
