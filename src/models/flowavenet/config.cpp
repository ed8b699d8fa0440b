#include "models/flowavenet/config.h"

#include <functional>
#include <numeric>

#include "models/architecture.h"
#include "models/flowavenet/flowavenet.h"

namespace lockstep::flowavenet {
namespace {

constexpr double kLargestHop = 65536;

class FloWaveNetArchitecture : public Architecture {
 public:
  void declare(Options& options) override { config_.declare(options); }
  void validate() override { config_.validate(); }
  std::unique_ptr<Network> build(const Init& init) const override {
    return std::make_unique<FloWaveNet>(config_, init);
  }

 private:
  Config config_;
};

}  // namespace

void Config::declare(Options& options) {
  options.add("blocks", blocks, "Context blocks; each halves the length and doubles the channels.")
      .at_least(1)
      .at_most(16);
  options.add("flows", flows, "Flows in a block, each an ActNorm and a coupling.").at_least(1);
  options.add("layers", layers, "Dilated layers in each coupling's WaveNet.")
      .at_least(1)
      .at_most(16);
  options.add("width", width, "Hidden channels of every WaveNet.").at_least(1);
  options
      .add("split_every", split_every,
           "Half the channels leave the flow after every this many blocks; 0 never splits.")
      .at_least(0);
  options.add("mel_bands", mel_bands, "Bands of the mel spectrogram; an even number.").at_least(2);
  options.add("affine", affine, "Couplings scale and shift; if false, they only shift.");
  options
      .add("upsample", upsample,
           "The factor of each upsampling stage; their product is the spectrogram's hop.")
      .at_least(1);
}

void Config::validate() const {
  if (mel_bands % 2 != 0) {
    fail_option("mel_bands", "must be even, since each coupling reads half the bands, but is {}",
                mel_bands);
  }
  if (upsample.empty()) fail_option("upsample", "must have at least one factor, such as [16, 16]");
  const double product = std::accumulate(upsample.begin(), upsample.end(), 1.0, std::multiplies());
  if (product > kLargestHop) {
    fail_option("upsample", "must multiply to a hop of at most {}, but gives {}", kLargestHop,
                product);
  }
}

int64_t Config::hop() const {
  return std::accumulate(upsample.begin(), upsample.end(), int64_t{1}, std::multiplies());
}

int64_t Config::length_unit() const {
  return std::lcm(hop(), int64_t{1} << blocks);
}

bool Config::splits_after(int64_t block) const {
  return split_every > 0 && (block + 1) % split_every == 0 && block + 1 < blocks;
}

}  // namespace lockstep::flowavenet

namespace lockstep {

void add_flowavenet(Registry<Architecture>& all) {
  all.add<flowavenet::FloWaveNetArchitecture>(
      "flowavenet", "FloWaveNet, a normalising flow from mel spectrograms to audio.");
}

}  // namespace lockstep
