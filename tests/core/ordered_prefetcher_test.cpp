#include "core/ordered_prefetcher.h"

#include <gtest/gtest.h>

#include <atomic>
#include <latch>
#include <memory>

namespace lockstep {
namespace {

TEST(OrderedPrefetcher, GivesEveryResultOnceAndInOrderOnAnyNumberOfThreads) {
  for (const int64_t threads : {0, 1, 3, 8}) {
    std::atomic<int64_t> calls = 0;
    {
      OrderedPrefetcher<std::unique_ptr<int64_t>> prefetcher(
          {.count = 400, .threads = threads, .depth = 5}, [&](int64_t index) {
            ++calls;
            return std::make_unique<int64_t>(index);
          });
      for (int64_t index = 0; index < 400;) {
        EXPECT_TRUE(prefetcher.next(0).empty());
        EXPECT_EQ(*prefetcher.next(), index++);
        for (const auto& result : prefetcher.next(3)) EXPECT_EQ(*result, index++);
      }
      EXPECT_THROW(prefetcher.next(), std::out_of_range);
    }
    EXPECT_EQ(calls, 400);
  }
}

TEST(OrderedPrefetcher, AnErrorComesAtItsOwnPlaceThoughALaterOneHappenedFirst) {
  std::latch later_has_failed(1);
  OrderedPrefetcher<int64_t> prefetcher({.threads = 2, .depth = 4}, [&](int64_t index) {
    if (index == 1) later_has_failed.wait();
    if (index == 3) later_has_failed.count_down();  // Its worker has finished with index 2.
    if (index == 1) throw std::domain_error("first");
    if (index == 2) throw std::range_error("later");
    return index;
  });
  EXPECT_EQ(prefetcher.next(), 0);
  EXPECT_THROW(prefetcher.next(2), std::domain_error);
  EXPECT_THROW(prefetcher.next(), std::domain_error);
}

TEST(OrderedPrefetcher, RunsAheadByItsDepthAndNoFurther) {
  std::atomic<int64_t> calls = 0;
  {
    OrderedPrefetcher<int64_t> prefetcher({.threads = 4, .depth = 3}, [&](int64_t index) {
      ++calls;
      return index;
    });
    EXPECT_THROW(prefetcher.next(4), std::out_of_range);
    prefetcher.next(2);
    while (calls < 5) std::this_thread::yield();
  }
  EXPECT_EQ(calls, 5);
}

TEST(OrderedPrefetcher, EachWorkerHasItsOwnCopyOfTheFunction) {
  std::latch all_at_work(3);
  OrderedPrefetcher<int> prefetcher({.count = 3, .threads = 3, .depth = 3},
                                    [&, calls = 0](int64_t /*index*/) mutable {
                                      all_at_work.arrive_and_wait();
                                      return ++calls;
                                    });
  EXPECT_EQ(prefetcher.next(3), std::vector({1, 1, 1}));
}

TEST(OrderedPrefetcher, WithoutThreadsTheConsumerDoesTheWork) {
  OrderedPrefetcher<std::thread::id> prefetcher(
      {.threads = 0}, [](int64_t /*index*/) { return std::this_thread::get_id(); });
  EXPECT_EQ(prefetcher.next(), std::this_thread::get_id());
}

}  // namespace
}  // namespace lockstep
