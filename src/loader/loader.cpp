#include "loader/loader.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace lockstep {

// This rank's micro-batches form one endless sequence of jobs. Workers take them in order, and may
// finish them in any.
struct Loader::State {
  struct Slot {
    bool done = false;
    MicroBatch batch;
    std::exception_ptr error;
  };

  State(const DataSet& data_set, const LoaderPlan& loader_plan)
      : data(data_set), plan(loader_plan) {}
  ~State() {
    {
      const std::scoped_lock lock(mutex);
      stopping = true;
    }
    has_room.notify_all();
    for (std::thread& worker : workers) worker.join();
  }

  MicroBatch make(int64_t job) const {
    const int64_t step = plan.first_step + (job / per_step);
    const int64_t index = plan.first_micro_batch + (job % per_step);
    return data.training(plan.seed, (step * plan.batch) + (index * plan.micro_batch),
                         plan.micro_batch, plan.pin);
  }

  void work() {
    ::pthread_setname_np(::pthread_self(), "lockstep-loader");
    std::unique_lock lock(mutex);
    while (true) {
      has_room.wait(lock, [&] { return stopping || std::ssize(slots) < most_ahead; });
      if (stopping) return;
      const int64_t job = delivered + std::ssize(slots);
      Slot& slot = slots.emplace_back();  // A deque's other elements come and go without moving it.
      lock.unlock();
      try {
        slot.batch = make(job);
      } catch (...) {
        slot.error = std::current_exception();
      }
      lock.lock();
      slot.done = true;
      if (step_is_ready()) has_step.notify_one();
    }
  }

  bool step_is_ready() const {
    return std::ssize(slots) >= per_step &&
           std::all_of(slots.begin(), slots.begin() + per_step, [](auto& s) { return s.done; });
  }

  const DataSet& data;
  const LoaderPlan plan;
  const int64_t per_step = plan.end_micro_batch - plan.first_micro_batch;
  /// The step that is due, and beyond it another, or enough to keep every worker busy.
  const int64_t most_ahead = per_step + std::max(per_step, 2 * plan.threads);

  std::mutex mutex;
  std::condition_variable has_room;
  std::condition_variable has_step;
  std::deque<Slot> slots;  ///< The jobs from `delivered` that have been taken.
  int64_t delivered = 0;
  bool stopping = false;
  std::vector<std::thread> workers;
};

Loader::Loader(const DataSet& data, const LoaderPlan& plan)
    : state_(std::make_unique<State>(data, plan)) {
  data.fill_caches();
  if (state_->per_step == 0 || data.keys().empty()) return;
  for (int64_t i = 0; i < plan.threads; ++i) {
    state_->workers.emplace_back(&State::work, state_.get());
  }
}

Loader::~Loader() = default;

std::vector<MicroBatch> Loader::next() {
  State& state = *state_;
  std::vector<MicroBatch> step;
  if (state.workers.empty()) {
    for (int64_t i = 0; i < state.per_step; ++i) step.push_back(state.make(state.delivered + i));
    state.delivered += state.per_step;
    return step;
  }
  std::unique_lock lock(state.mutex);
  state.has_step.wait(lock, [&] { return state.step_is_ready(); });
  for (int64_t i = 0; i < state.per_step; ++i) {
    if (state.slots[i].error) std::rethrow_exception(state.slots[i].error);
  }
  for (int64_t i = 0; i < state.per_step; ++i) {
    step.push_back(std::move(state.slots.front().batch));
    state.slots.pop_front();
  }
  state.delivered += state.per_step;
  lock.unlock();
  state.has_room.notify_all();
  return step;
}

}  // namespace lockstep
