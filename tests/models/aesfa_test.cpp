// Sizes, options and errors. The golden values are checked through the recipe, in tests/train.

#include "models/aesfa/aesfa.h"

#include <ATen/ATen.h>

#include "models/aesfa/stem.h"
#include "support/files.h"
#include "support/golden.h"

namespace lockstep {
namespace {

using testing::golden_tensor;
using testing::relative_error;

std::shared_ptr<Architecture> image_architecture(const std::string& type,
                                                 const std::string& options) {
  return from_toml<std::shared_ptr<Architecture>>(fmt::format("type = '{}'\n{}", type, options));
}

std::unique_ptr<Network> image_network(const std::string& type, const std::string& options) {
  return image_architecture(type, options)->build({Key(1), at::kFloat});
}

at::Tensor some_pictures(int64_t count, int64_t height, int64_t width) {
  return golden_tensor("pictures", {count, 3, height, width}, 0.5, 0.5);
}

struct StyleTransfer {
  explicit StyleTransfer(const std::string& options)
      : encoder(image_network("aesfa_encoder", options)),
        decoder(image_network("aesfa_decoder", options)) {}

  Value content(const at::Tensor& x) const { return encoder->call("forward", {x})[0]; }
  Value style(const at::Tensor& x) const { return encoder->call("style", {x})[0]; }
  at::Tensor operator()(const at::Tensor& x, const at::Tensor& y) const {
    return decoder->call("forward", {content(x), style(y)})[0].tensor();
  }

  std::unique_ptr<Network> encoder;
  std::unique_ptr<Network> decoder;
};

TEST(Aesfa, AnySizeComesOutAtTheContentsSize) {
  const StyleTransfer transfer("channels = 8");
  for (const auto& [height, width] :
       {std::pair{1, 1}, {1, 37}, {2, 3}, {15, 16}, {17, 23}, {41, 8}}) {
    const at::Tensor y = transfer(some_pictures(1, height, width), some_pictures(1, width, height));
    EXPECT_THAT(y.sizes(), ::testing::ElementsAre(1, 3, height, width));
    EXPECT_TRUE(y.isfinite().all().item<bool>());
  }
}

TEST(Aesfa, OneStyleServesAllContentsAndSamplesDoNotMix) {
  const StyleTransfer transfer("channels = 8");
  const at::Tensor contents = some_pictures(3, 24, 16);
  const at::Tensor style = some_pictures(1, 19, 20);
  EXPECT_LT(
      relative_error(transfer(contents, style)[2], transfer(contents.narrow(0, 2, 1), style)[0]),
      1e-4);
}

TEST(Aesfa, EveryValidShapeTrains) {
  for (const char* options :
       {"channels = 2", "channels = 7\nalpha = 0.3", "channels = 8\nstyle_kernel = 5",
        "channels = 12\nalpha = 0.9\nstyle_kernel = 1"}) {
    const StyleTransfer transfer(options);
    transfer(some_pictures(2, 16, 20), some_pictures(2, 24, 16)).square().sum().backward();
    for (const Network* network : {transfer.encoder.get(), transfer.decoder.get()}) {
      for (const auto& [key, tensor] : network->parameters()) {
        ASSERT_TRUE(tensor.grad().defined()) << options << key;
        EXPECT_TRUE(tensor.grad().isfinite().all().item<bool>()) << options << key;
      }
    }
  }
}

TEST(Aesfa, ACentredStartIgnoresTheStyleAndKeepsTheSignalsSize) {
  const StyleTransfer transfer("channels = 16\nstart = 'centred'");
  const at::Tensor x = some_pictures(1, 32, 32);
  const at::Tensor y = transfer(x, x);
  EXPECT_TRUE(y.equal(transfer(x, 1 - x)));
  EXPECT_GT(y[0][0].std().item<double>(), 0.01);
  EXPECT_GT(transfer.content(x).list()[0].tensor().std().item<double>(), 0.1);
}

TEST(Aesfa, TheMergedStemEqualsItsLayers) {
  struct Holder : NativeNetwork {
    using NativeNetwork::NativeNetwork;
    Values call(const std::string& /*method*/, const Values& /*arguments*/) override { return {}; }
  } holder({Key(1), at::kDouble});
  const aesfa::Stem stem(Scope(holder), 7, {2, 5});
  const at::Tensor x = some_pictures(2, 40, 56).to(at::kDouble);
  const NamedTensors weights = holder.parameters();
  const at::Tensor wide = at::conv2d(x, weights[0].tensor, weights[1].tensor, 1, 3);
  const auto band = [](const at::Tensor& maps, const at::Tensor& weight) {
    return at::leaky_relu(at::conv2d(at::reflection_pad2d(maps, {1, 1, 1, 1}), weight, {}, 2));
  };
  const aesfa::Octaves y = stem(x);
  EXPECT_LT(relative_error(y.high, band(wide, weights[2].tensor)), 1e-12);
  EXPECT_LT(relative_error(y.low, band(at::avg_pool2d(wide, 2), weights[3].tensor)), 1e-12);
}

TEST(Aesfa, ExplainsWrongOptionsAndArguments) {
  EXPECT_INPUT_ERROR(image_architecture("aesfa_encoder", "alpha = 1"),
                     "alpha: an alpha of 1 leaves the high band");
  EXPECT_INPUT_ERROR(image_architecture("aesfa_decoder", "alpha = 0"), "leaves the low band");
  EXPECT_INPUT_ERROR(image_architecture("aesfa_decoder", "style_kernel = 4"),
                     "style_kernel: a kernel must have an odd size");

  const StyleTransfer transfer("channels = 4");
  const at::Tensor x = some_pictures(3, 16, 16);
  const Value content = transfer.content(x);
  const auto decode = [&](const Values& arguments) {
    transfer.decoder->call("forward", arguments);
  };
  EXPECT_INPUT_ERROR(transfer.content(x[0]), "pictures [B, 3, H, W]");
  EXPECT_INPUT_ERROR(decode({content}), "a content code and a style code");
  EXPECT_INPUT_ERROR(decode({content, content}), "the method 'style'");
  EXPECT_INPUT_ERROR(decode({content, StyleTransfer("channels = 6").style(x)}), "8 and 8 channels");
  EXPECT_INPUT_ERROR(decode({content, StyleTransfer("channels = 4\nstyle_kernel = 5").style(x)}),
                     "[B, 8, 3, 3]");
  EXPECT_INPUT_ERROR(decode({content, transfer.style(x.narrow(0, 0, 2))}), "but holds 2");
}

TEST(Features, GivesItsTapsInOrderOrOneAlone) {
  const auto network =
      image_network("features", "model = 'vgg19'\ntaps = ['relu2_1', 'conv2_1', 'pool1', 'input']");
  const at::Tensor x = some_pictures(2, 13, 16);
  const Values maps = network->call("forward", {x});
  EXPECT_EQ(Value(maps).describe(),
            "(float32 [2, 128, 6, 8], float32 [2, 128, 6, 8], float32 [2, 64, 6, 8], float32 [2, "
            "3, 13, 16])");
  EXPECT_LT(maps[1].tensor().min().item<double>(), 0);
  EXPECT_TRUE(maps[0].tensor().equal(maps[1].tensor().relu()));
  for (int64_t tap = 0; tap < 4; ++tap) {
    EXPECT_TRUE(network->call("forward", {x, tap}).at(0).tensor().equal(maps[tap].tensor())) << tap;
  }
  EXPECT_INPUT_ERROR(network->call("forward", {x, int64_t{4}}), "counts the 4 taps from 0");
}

TEST(Features, IgnoresOnlyTheKeysPastItsDeepestTap) {
  const auto vgg = image_architecture("features", "model = 'vgg19_normalised'");
  for (const char* key : {"32.weight", "51.bias"}) EXPECT_TRUE(vgg->ignores_key(key)) << key;
  for (const char* key : {"29.weight", "3.weight", "features.32.weight"}) {
    EXPECT_FALSE(vgg->ignores_key(key)) << key;
  }
  EXPECT_INPUT_ERROR(image_architecture("features", "model = 'vgg19'\ntaps = 'conv6_1'"),
                     "did you mean");
  EXPECT_INPUT_ERROR(image_architecture("features", "model = 'resnet18'\ntaps = []"),
                     "at least one");
}

}  // namespace
}  // namespace lockstep
