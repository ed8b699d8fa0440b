#include "loader/loader.h"

#include <ATen/DeviceAccelerator.h>

#include <algorithm>

namespace lockstep {
namespace {

// This rank's micro-batches form one endless sequence, `per_step` of them to a step.
OrderedPrefetcher<MicroBatch> prefetch_micro_batches(const Dataset& data,
                                                     const DataLoaderOptions& plan,
                                                     int64_t per_step) {
  data.fill_caches();
  // The depth covers the step that is due, and another or enough to keep every worker busy.
  const PrefetchOptions options{.threads = per_step == 0 || data.keys().empty() ? 0 : plan.threads,
                                .depth = per_step + std::max(per_step, 2 * plan.threads),
                                .thread_name = "lockstep-loader"};
  const c10::DeviceIndex gpu = plan.pin ? at::accelerator::getDeviceIndex() : c10::DeviceIndex{0};
  const auto load = [&data, plan, per_step, gpu](int64_t number) {
    // The pinned allocator queries events, for which a new thread would open a context on GPU 0.
    if (plan.pin) at::accelerator::setDeviceIndex(gpu);
    const int64_t step = plan.first_step + (number / per_step);
    const int64_t index = plan.first_micro_batch + (number % per_step);
    return data.training(plan.seed, (step * plan.batch) + (index * plan.micro_batch),
                         plan.micro_batch, plan.pin);
  };
  return {options, load};
}

}  // namespace

DataLoader::DataLoader(const Dataset& data, const DataLoaderOptions& plan)
    : per_step_(plan.end_micro_batch - plan.first_micro_batch),
      prefetcher_(prefetch_micro_batches(data, plan, per_step_)) {}

}  // namespace lockstep
