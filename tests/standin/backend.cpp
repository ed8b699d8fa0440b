// Registers the stand-in with LibTorch as the library is loaded: its devices, streams and events.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/SDPBackend.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <cstdlib>

#include "standin/memory.h"
#include "standin/standin.h"
#include "standin/steps.h"
#include "standin/timeline.h"

namespace lockstep::standin {
namespace {

class Guard : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return gpu_count(); }
  c10::Device getDevice() const override { return {kDeviceType, thread_state().device}; }
  void setDevice(c10::Device device) const override { thread_state().device = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { setDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kDeviceType, std::exchange(thread_state().device, device.index())};
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream_of(device, thread_state().stream);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_of(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return stream_of(device, 1 + (streams_taken_++ % (kStreams - 1)));
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_of(stream.device(), std::exchange(thread_state().stream, stream.id()));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    note_use_of(stream.device_index());
    if (*event == nullptr) *event = new Mark;
    Mark& mark = *static_cast<Mark*>(*event) = mark_of(stream.id());
    const auto now = std::chrono::steady_clock::now().time_since_epoch();
    mark.recorded = std::chrono::duration<double, std::milli>(now).count();
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    return static_cast<Mark*>(end)->recorded - static_cast<Mark*>(start)->recorded;
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Mark*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    stream_waits(stream.id(), *static_cast<Mark*>(event));
  }
  bool queryEvent(void* event) const override { return !static_cast<Mark*>(event)->never_reached; }
  bool queryStream(const c10::Stream& stream) const override {
    return !mark_of(stream.id()).never_reached;
  }

  void synchronizeEvent(void* event) const override { synchronize(*static_cast<Mark*>(event)); }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronize(mark_of(stream.id()));
  }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override {
    synchronize(mark_of_device());
  }

 private:
  c10::Stream stream_of(c10::Device device, int id) const {
    return c10::Stream(c10::Stream::UNSAFE, device.has_index() ? device : getDevice(), id);
  }
  static void synchronize(const Mark& mark) {
    forbid_wait_in_step("a synchronisation");
    host_waits(mark);
  }

  mutable std::atomic<int> streams_taken_ = 0;
};

class Hooks : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return gpu_count() > 0; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
  // The CPU's kernels do the drawing, and some of them take no generator.
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*device*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

// A GPU fuses attention, so counting its separate operators would mislead.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool /*causal*/,
                         std::optional<double> /*scale*/, bool /*grouped*/) {
  const bool plain = query.dim() == 4 && key.sizes() == value.sizes() && !mask && dropout == 0 &&
                     query.stride(3) == 1 && key.stride(3) == 1 && value.stride(3) == 1;
  return static_cast<int64_t>(plain ? at::SDPBackend::flash_attention : at::SDPBackend::math);
}

[[maybe_unused]] const bool kRegistered = [] {
  c10::register_privateuse1_backend("standin");
  c10::impl::registerDeviceGuard(kDeviceType, new Guard);
  c10::SetAllocator(kDeviceType, &device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
  follow_steps();
  catch_host_access();
  // The stand-in for NCCL calls MPI beside lockstep's own threads.
  ::setenv("OMPI_MPI_THREAD_LEVEL", "3", 1);
  return true;
}();

}  // namespace
}  // namespace lockstep::standin
