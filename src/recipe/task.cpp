#include "recipe/task.h"

#include <algorithm>

#include "core/text.h"

namespace lockstep {

void OutputSpec::declare(Options& options) {
  options
      .add("kind", kind,
           "A WAV, a PNG, a PNG of a waveform's or a [B, bands, frames] tensor's spectrum, an NPY, "
           "a PNG of class numbers or of the greatest of their logits, or a line for each string.")
      .required()
      .one_of({"audio", "image", "spectrogram", "array", "mask", "text"});
  options.add("key", key, "The key of the state to write. By default the table's name.");
  options
      .add("sample_rate", sample_rate,
           "Of audio. By default the key's own, or the one rate that the recipe states.")
      .at_least(1);
  options.add("range", range, "The values that an image shows as black and as white.");
  options.add("like", like, "A data table whose `scale` and `normalize` are undone first.");
}

void OutputSpec::validate() const {
  if (range.size() != 2 || range[0] >= range[1]) {
    fail_option("range", "must be two rising numbers, such as [-1, 1]");
  }
}

void SampleSpec::declare(Options& options) {
  OutputSpec::declare(options);
  options.add("count", count, "How many of the first validation samples are shown.").at_least(1);
  options.add("columns", columns, "Of an image grid; 0 makes it about square.").at_least(0);
  options.add("injectors", injectors, "Run after the phases, on these samples only.");
}

void SampleSpec::read(Node& node, const Place& place) {
  where = fmt::format("{}: {}", node.origin.place, place.path);
  read_table(node, place, *this);
}

void InputSpec::declare(Options& options) {
  options.add("kind", kind, "What the files hold.")
      .required()
      .one_of({"audio", "image", "array", "mask"});
  options.add("shape", shape, "The shape that one file must have; -1 stands for any size.")
      .at_least(-1);
  options
      .add("sample_rate", sample_rate,
           "Audio is resampled to this. By default the one rate that the recipe states.")
      .at_least(1);
  options
      .add("channels", channels,
           "Audio is mixed to this many. By default those that were trained on, or 1.")
      .at_least(1)
      .at_most(1024);
  options.add("like", like,
              "The data table that prepares it, or \"none\". By default that of the same name.");
  options.add("whole", whole,
              "Does not resize or crop a picture as validation does. By default true only if the "
              "task writes a picture or a mask, or cuts this input into windows.");
}

void ResultSpec::declare(Options& options) {
  OutputSpec::declare(options);
  options
      .add("combine", combine,
           "Makes one array of the windows' results, where their size does not follow the input's.")
      .one_of({"mean", "max"});
}

void WindowLength::read(Node& node, const Place& /*place*/) {
  constexpr double kMost = 1e9;
  if (const auto* count = node.as<int64_t>()) {
    *this = {static_cast<double>(*count), false};
  } else if (const auto* text = node.as<std::string>(); text != nullptr && text->ends_with('s')) {
    *this = {parse_duration(*text), true};
  } else {
    fail_type(node, R"(a count of samples, pixels or frames, or seconds such as "10s")");
  }
  if (!(value >= 0 && value <= kMost)) fail_input("must be from 0 to 1e9, but is {}", node.text());
}

void WindowSpec::declare(Options& options) {
  options
      .add("size", size,
           "The samples, pixels or frames along each side, or for audio a time such as \"10s\". 0 "
           "takes every input whole.")
      .required();
  options.add("overlap", overlap,
              "What neighbours share; by default a quarter of `size`. The result is that of a "
              "whole pass if this is four times as far as the network sees to each side.");
  options
      .add("align", align,
           "The network's total stride or hop. Sizes are rounded up to multiples of it.")
      .at_least(1)
      .at_most(1e9);
  options.add("input", input, "The input that is cut, if the task has several.");
  options.add("axes", axes,
              "The one or two axes of an array that are cut. By default those that its table "
              "crops, or the last.");
  options.add("join", join,
              "Only the injectors up to the last that makes one of these keys run on windows. The "
              "rest run once, on these keys of the whole input.");
}

void WindowSpec::validate() const {
  if (axes.size() > 2) fail_option("axes", "must have one or two axes, but has {}", axes.size());
  if (size.value > 0 && overlap && overlap->is_seconds == size.is_seconds &&
      overlap->value >= size.value)
    fail_option("overlap", "is {}, but must be less than the size, {}", overlap->value, size.value);
}

void TaskSpec::declare(Options& options) {
  options.add("default", is_default, "Runs when `infer` names no task.");
  options.add("inputs", inputs, "The keys that --input fills. Audio also gives KEY_length.");
  options.add("injectors", injectors, "Run in order, on one file at a time.");
  options.add("outputs", outputs, "What is written, each to a folder of its name.").required();
  options.add("window", window, "Runs a long input in overlapping windows, and blends the seams.");
}

void TaskSpec::validate() const {
  for (const auto& [name, output] : outputs) {
    if (output.combine && output.kind != "array")
      fail_option("outputs", "'{}' says `combine`, so its kind must be \"array\"", name);
  }
  if (!has_windows()) return;
  std::vector<std::string> keys;
  for (const auto& [key, input] : inputs) keys.push_back(key);
  if (keys.empty()) fail_option("window", "the task has no input to cut");
  if (window->input.empty() ? keys.size() > 1 : !inputs.contains(window->input)) {
    fail_option("window", "`input` must name the input that is cut; {}",
                suggest(window->input, keys));
  }
  const std::string& kind = inputs.at(windowed_input()).kind;
  if (kind != "audio" &&
      (window->size.is_seconds || (window->overlap && window->overlap->is_seconds)))
    fail_option("window", "only audio has seconds; count the {}'s pixels or frames", kind);
  if (kind != "array" && !window->axes.empty()) fail_option("window", "only arrays take `axes`");
  for (const std::string& key : window->join) {
    const auto makes_it = [&](const InjectorSpec& spec) {
      return std::ranges::count(spec.injector->outputs(), key) > 0;
    };
    if (std::ranges::none_of(injectors, makes_it))
      fail_option("window", "`join` names '{}', which no injector of the task makes", key);
  }
}

void TaskSpec::read(Node& node, const Place& place) {
  where = fmt::format("{}: {}", node.origin.place, place.path);
  read_table(node, place, *this);
}

}  // namespace lockstep
