// A bare tensor as a network, for losses that optimise a picture or an array directly.

#include <ATen/ATen.h>

#include <algorithm>

#include "core/tensor/noise.h"
#include "media/array.h"
#include "media/image.h"
#include "models/architecture.h"

namespace lockstep {
namespace {

struct Canvas final : Architecture {
  std::vector<int64_t> shape;
  int64_t count = 1;
  double fill = 0;
  std::optional<fs::path> start;
  std::vector<double> range = {0, 1};
  double noise = 0;

  void declare(Options& o) override {
    o.add("shape", shape, "One sample's shape, such as [3, 64, 64].").required().at_least(1);
    o.add("count", count, "How many samples it holds.").at_least(1);
    o.add("fill", fill, "The value that it starts from without `start`.");
    o.add("start", start, "A picture or an array to start from; read at step 0 only.")
        .on_resume(OnResume::kFree);
    o.add("range", range, "What black and white, or the bytes 0 and 255, of `start` become.");
    o.add("noise", noise, "The deviation of the Gaussian noise added to its first values.")
        .at_least(0);
  }

  void validate() override {
    if (shape.empty()) fail_option("shape", "must list at least one size, but is empty");
    auto elements = static_cast<double>(count);
    for (const int64_t size : shape) elements *= static_cast<double>(size);
    if (elements > 0x1p32) fail_option("shape", "gives {} values; the limit is 2^32", elements);
    if (range.size() != 2 || range[0] >= range[1]) {
      fail_option("range", "must be two rising numbers, such as [-1, 1]");
    }
  }

  std::unique_ptr<Network> build(const Init& init) const override;
};

class CanvasNetwork final : public NativeNetwork {
 public:
  CanvasNetwork(const Canvas& options, const Init& init) : NativeNetwork(init), options_(options) {
    const Scope scope(*this);
    std::vector<int64_t> shape = options.shape;
    shape.insert(shape.begin(), options.count);
    start_ = scope.buffer("start", at::full(shape, options.fill, at::kDouble));
    const at::Tensor noise = normal_noise(scope.key("value"), shape, at::kDouble);
    value_ = scope.parameter("value", noise * options.noise + options.fill);
  }

  // The constructor does not read the file, so that a run can resume without it.
  bool initializes_from_data() const override { return options_.start.has_value(); }
  void initialize(const std::string& /*method*/, const std::vector<Values>& /*arguments*/,
                  const SumOverMicroBatches& /*sum*/,
                  const std::vector<std::string>& loaded) override {
    if (!options_.start) return;
    start_.copy_(read_start(*options_.start));
    if (std::ranges::count(loaded, "value") == 0) value_.detach().sub_(options_.fill).add_(start_);
  }

  std::vector<std::string> methods() const override { return {"forward", "start"}; }
  Values call(const std::string& method, const Values& arguments) override {
    if (!arguments.empty()) {
      fail_input("a canvas takes no arguments, but got {}", Value(arguments).describe());
    }
    // The result is a copy, since the next update must not change it.
    return {method == "start" ? start_.clone() : value_.clone()};
  }

 private:
  at::Tensor from_bytes(const at::Tensor& bytes) const {
    return bytes * ((options_.range[1] - options_.range[0]) / 255) + options_.range[0];
  }

  at::Tensor read_picture(const fs::path& file) const {
    const Image image = read_image(file);
    const at::Tensor rgb =
        at::tensor(image.pixels).view({image.height, image.width, 3}).permute({2, 0, 1});
    at::Tensor values = from_bytes(rgb.to(at::kDouble));
    if (options_.shape.size() == 3 && options_.shape[0] == 3) return values;
    return 0.299 * values[0] + 0.587 * values[1] + 0.114 * values[2];  // ITU-R BT.601
  }

  at::Tensor read_numbers(const fs::path& file) const {
    const Array array = read_array(file);
    const at::Tensor values = at::tensor(array.values(), at::kDouble).view(array.shape);
    if (!values.isfinite().all().item<bool>()) {
      fail_input("the canvas's 'start', {}, holds values that are not finite", file.string());
    }
    return array.type == ElementType::kUInt8 ? from_bytes(values) : values;
  }

  at::Tensor read_start(const fs::path& file) const {
    const bool is_picture = kind_of(sniff_format(InputFile(file))) == MediaKind::kImage;
    const at::Tensor values = is_picture ? read_picture(file) : read_numbers(file);
    if (values.squeeze().sizes() == start_.squeeze().sizes()) return values.reshape(start_.sizes());
    if (values.squeeze().sizes() == start_[0].squeeze().sizes()) {
      return values.reshape(options_.shape);
    }
    fail_input("the canvas's 'shape' is {}, but its 'start', {}, is {}; resize one of them",
               format_shape(options_.shape), file.string(), format_shape(values.sizes()));
  }

  Canvas options_;
  at::Tensor start_;
  at::Tensor value_;
};

std::unique_ptr<Network> Canvas::build(const Init& init) const {
  return std::make_unique<CanvasNetwork>(*this, init);
}

}  // namespace

void add_canvas(Registry<Architecture>& all) {
  all.add<Canvas>("canvas",
                  "A bare tensor [count, ...] to optimise. `forward()` gives it, and `start()` "
                  "what it started from, without the noise.");
}

}  // namespace lockstep
