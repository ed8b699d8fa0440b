// Injectors that call a network.

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include "pipeline/arguments.h"
#include "pipeline/injectors/common.h"
#include "signal/constant_tensor.h"

namespace lockstep {
namespace {

class CallNetwork final : public Injector {
 public:
  /// `role` is the option that names the network.
  explicit CallNetwork(std::string role) : role_(std::move(role)) {}

  void declare(Options& o) override {
    o.add(role_, call_.network, "The network to call.").required();
    o.add("in", in_, CallArguments::kDoc);
    o.add("args", named_, "More arguments, by name.");
    o.add("out", out_, CallOutputs::kDoc).required();
    o.add("method", call_.method, "The method to call.");
    o.add("grad", grad_, "Whether gradients flow back through the call.");
    o.add("ema", call_.ema, "Uses the network's averaged weights, in eval mode.");
    o.add("mode", mode_, "With auto, a network is in training mode while it trains.")
        .one_of({"auto", "eval"});
  }
  void validate() override {
    call_.eval = mode_ == "eval";
    call_.results = out_.choice;
  }

  std::vector<std::string> inputs(int64_t /*step*/) const override {
    std::vector<std::string> keys = in_.keys();
    for (const auto& [name, argument] : named_)
      keys = concat_keys(std::move(keys), argument.keys());
    return keys;
  }
  std::vector<std::string> outputs() const override { return out_.keys.names; }
  std::vector<NetworkCall> calls() const override { return {call_}; }

  void run(State& state, const Context& context) const override {
    std::map<std::string, Value> named = in_.keywords(state, context.step);
    for (const auto& [name, argument] : named_) {
      if (!named.emplace(name, argument.resolve(state, context.step)).second)
        fail_input("the argument '{}' is given twice", name);
    }
    const at::AutoGradMode graph(grad_ && at::GradMode::is_enabled());
    Values results = context.call(call_, in_.positional(state, context.step), named);
    // A network may hand back one of its parameters or arguments as it is.
    if (!grad_) results = Value(std::move(results)).detached().list();
    out_.keys.assign(state, std::move(results), fmt::format("{}.{}", call_.network, call_.method));
  }

 private:
  std::string role_;
  NetworkCall call_;
  CallArguments in_;
  std::map<std::string, Argument> named_;
  CallOutputs out_;
  bool grad_ = true;
  std::string mode_ = "auto";
};

// Computes out(y, x) = image(y + dy, x + dx), bilinear and clamped to the image, where `flow` [B,
// 2, H, W] holds dx and dy in pixels: the warp of FlowNet 2.0 (Ilg and others, 2017).
at::Tensor warp_by_flow(const at::Tensor& image, const at::Tensor& flow) {
  constexpr int64_t kBilinear = 0;
  constexpr int64_t kBorder = 1;
  const at::Tensor pixels = at_least_float32(image);
  const at::Tensor shift = flow.to(pixels.dtype());
  const auto scaled = [](const at::Tensor& position, int64_t size) {
    return position * (2.0 / static_cast<double>(std::max<int64_t>(size - 1, 1))) - 1;
  };
  const int64_t height = image.size(2);
  const int64_t width = image.size(3);
  const at::Tensor x = shift.select(1, 0) + at::arange(width, pixels.options());
  const at::Tensor y = shift.select(1, 1) + at::arange(height, pixels.options()).unsqueeze(1);
  const at::Tensor grid = at::stack({scaled(x, width), scaled(y, height)}, -1);
  return at::grid_sampler(pixels, grid, kBilinear, kBorder, /*align_corners=*/true)
      .to(image.dtype());
}

class MultiFrameCombiner final : public InOutInjector {
 public:
  void declare(Options& o) override {
    o.add("mode", mode_, "Aligns a video's frames to its middle one, or repeats a still picture.")
        .required()
        .one_of({"combine", "synthesize"});
    declare_keys(o, "Video [B, F, C, H, W] to combine, or pictures [B, C, H, W].",
                 "Gets [B, F·C, H, W]; combine also writes OUT_flow_sample.");
    o.add("in_hq", in_hq_, "The target video or pictures, if any.");
    o.add("out_hq", out_hq_, "Gets the target's middle frame, or the pictures as they are.");
    o.add("flow", flow_, "For combine: a network from [B, C, 2, H, W] to flow [B, 2, H, W].");
    o.add("frames", frames_, "For synthesize: F.").at_least(1).at_most(4096);
  }
  void validate() override {
    if (combines() == flow_.empty()) {
      fail_option("flow", "mode \"{}\" {} flow network", mode_,
                  combines() ? "needs a" : "takes no");
    }
    if (combines() == frames_.has_value()) {
      fail_option("frames", "mode \"{}\" {} number of frames", mode_,
                  combines() ? "takes no" : "needs a");
    }
    if (in_hq_.empty() != out_hq_.empty()) fail_input("give both in_hq and out_hq, or neither");
  }

  std::vector<std::string> inputs(int64_t /*step*/) const override {
    if (in_hq_.empty()) return {in_};
    return {in_, in_hq_};
  }
  std::vector<std::string> outputs() const override {
    std::vector<std::string> keys = {out_};
    if (!out_hq_.empty()) keys.push_back(out_hq_);
    if (combines()) keys.push_back(out_ + "_flow_sample");
    return keys;
  }
  std::vector<NetworkCall> calls() const override {
    if (!combines()) return {};
    return {NetworkCall{.network = flow_}};
  }

  void run(State& state, const Context& context) const override {
    const at::Tensor x = state.tensor(in_);
    const int64_t rank = combines() ? 5 : 4;
    if (x.dim() != rank) fail_shape(in_, x, combines() ? "[B, F, C, H, W]" : "[B, C, H, W]");
    if (!in_hq_.empty()) {
      const at::Tensor hq = state.tensor(in_hq_);
      if (hq.dim() != rank || (combines() && hq.size(1) != x.size(1))) {
        fail_shape(in_hq_, hq, fmt::format("of the same rank and frames as '{}'", in_));
      }
      state.set(out_hq_, combines() ? hq.select(1, hq.size(1) / 2) : hq);
    }
    if (!combines()) return state.set(out_, x.repeat({1, *frames_, 1, 1}));
    const std::vector<at::Tensor> frames = aligned_frames(x, context);
    state.set(out_, at::cat(frames, 1));
    state.set(out_ + "_flow_sample", at::cat(frames, 0));
  }

 private:
  bool combines() const { return mode_ == "combine"; }

  std::vector<at::Tensor> aligned_frames(const at::Tensor& video, const Context& context) const {
    const int64_t middle = video.size(1) / 2;
    std::vector<at::Tensor> frames = {video.select(1, middle)};
    const std::vector<int64_t> shape = {video.size(0), 2, video.size(3), video.size(4)};
    const at::NoGradGuard no_grad;
    for (int64_t i = 0; i < video.size(1); ++i) {
      if (i == middle) continue;
      const at::Tensor frame = video.select(1, i);
      const at::Tensor pair = at_least_float32(at::stack({frames.front(), frame}, 2));
      const Values flow = context.call({.network = flow_}, {pair}, {});
      if (flow.empty() || !flow[0].is_tensor() || flow[0].tensor().sizes() != shape) {
        fail_input("the network '{}' must give a flow of shape {}, but gives {}", flow_,
                   format_shape(shape), Value(flow).describe());
      }
      frames.push_back(warp_by_flow(frame, flow[0].tensor()));
    }
    return frames;
  }

  std::string mode_;
  std::string in_hq_;
  std::string out_hq_;
  std::string flow_;
  std::optional<int64_t> frames_;
};

}  // namespace

void register_call_injectors(Registry<Injector>& all) {
  all.add<CallNetwork>("generator", "Calls a network.", "generator");
  all.add<CallNetwork>("discriminator", "Calls a network, just as generator does.",
                       "discriminator");
  all.add<MultiFrameCombiner>("multi_frame_combiner",
                              "Stacks a video's frames as channels, aligned by optical flow.");
}

}  // namespace lockstep
