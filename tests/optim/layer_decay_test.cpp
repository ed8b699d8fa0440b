#include "optim/layer_decay.h"

#include <gmock/gmock.h>

namespace lockstep {
namespace {

TEST(LayerDecay, NumbersCountInOrderAndTheRestKeepsTheFullRate) {
  const auto decay =
      from_toml<LayerDecay>("factor = 0.5\nlayers = [['m.cls', 'm.patch.*'], '*.blocks.#.*']");
  EXPECT_THAT(decay.factors({"m.blocks.10.fc1.w", "m.blocks.2.fc1.w", "m.blocks.2.fc2.w",
                             "m.blocks.9.w", "m.cls", "m.head.1.w", "m.patch.0.w"}),
              ::testing::ElementsAre(0.5, 0.125, 0.125, 0.25, 0.0625, 1, 0.0625));
}

TEST(LayerDecay, APatternThatAddsNothingIsRefused) {
  for (const std::string layers : {"['m.block.#.*']", "['m.*', 'm.blocks.#.*']"}) {
    const auto decay = from_toml<LayerDecay>("factor = 0.5\nlayers = " + layers);
    EXPECT_THROW(decay.factors({"m.blocks.0.w"}), InputError) << layers;
  }
  EXPECT_THROW(from_toml<LayerDecay>("factor = 0.5\nlayers = ['m.#.#.w']"), InputError);
}

}  // namespace
}  // namespace lockstep
