// What the loader's threads share, all at once, so that ThreadSanitizer has something to watch.
#include <ATen/ATen.h>
#include <sys/resource.h>

#include <memory>

#include "loader/data_fixture.h"
#include "loader/loader.h"
#include "media/image.h"

namespace lockstep::testing {
namespace {

class LoaderThreads : public DataFixture {
 protected:
  void write_noisy_pictures(const std::string& store) const {
    std::vector<PackedItem> items;
    for (int64_t i = 0; i < 6; ++i) {
      Image image{40 + i, 50 - i};
      for (int64_t at = 0; at < 3 * image.width * image.height; ++at) {
        image.pixels.push_back(static_cast<uint8_t>(at * (i + 3)));
      }
      const bool is_jpeg = i % 2 == 0;
      items.push_back({std::to_string(i),
                       is_jpeg ? Encoding::kJpeg : Encoding::kPng,
                       {3, image.height, image.width},
                       i,
                       is_jpeg ? encode_jpeg(image) : encode_png(image)});
      measure_pixels(items.back(), image.pixels);
    }
    write_store(folder_ / store, StoreKind::kImage, items, 3);
  }

  /// Stores keep only part of the limit open, so shards are closed under other threads' reads.
  Dataset open_with_few_files(std::string_view toml) const {
    rlimit usual{};
    ::getrlimit(RLIMIT_NOFILE, &usual);
    const rlimit low{64, usual.rlim_max};
    ::setrlimit(RLIMIT_NOFILE, &low);
    const std::unique_ptr<rlimit, void (*)(rlimit*)> restore(
        &usual, [](rlimit* limit) { ::setrlimit(RLIMIT_NOFILE, limit); });
    return open(toml);
  }
};

TEST_F(LoaderThreads, ShareShardsDecodersAndPooledMemory) {
  write_clips("clips", std::vector<int64_t>(8, 20'000), 1);
  write_noisy_pictures("pictures");
  const Dataset data = open_with_few_files(
      "sound = { store = 'clips', crop = 17000 }\n"
      "picture = { store = 'pictures', resize.short_side = [24, 60], crop = 16, flip = true }");
  DataLoader loader(data,
                    {.seed = 3, .batch = 4, .micro_batch = 2, .end_micro_batch = 2, .threads = 4});
  for (int64_t step = 0; step < 12; ++step) {
    const std::vector<MicroBatch> batches = loader.next();
    for (int64_t i = 0; i < 2; ++i) {
      const MicroBatch expected = data.training(3, (4 * step) + (2 * i), 2);
      for (const auto& [key, value] : expected.tensors) {
        ASSERT_TRUE(tensor(batches.at(i), key).equal(value)) << key << " at step " << step;
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::testing
