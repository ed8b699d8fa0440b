#include "recipe/task.h"

namespace lockstep {

void OutputSpec::declare(Options& options) {
  options
      .add("kind", kind,
           "A WAV, a PNG, a PNG of a waveform's or a [B, bands, frames] tensor's spectrum, or an "
           "NPY.")
      .required()
      .one_of({"audio", "image", "spectrogram", "array"});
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
  options.add("kind", kind, "What the files hold.").required().one_of({"audio", "image", "array"});
  options.add("shape", shape, "The shape that one file must have; -1 stands for any size.")
      .at_least(-1);
  options
      .add("sample_rate", sample_rate,
           "Audio is resampled to this. By default the one rate that the recipe states.")
      .at_least(1);
  options.add("like", like,
              "The data table that prepares it, or \"none\". By default that of the same name.");
  options.add("whole", whole,
              "Does not resize or crop a picture as validation does. By default true only if the "
              "task writes a picture.");
}

void TaskSpec::declare(Options& options) {
  options.add("default", is_default, "Runs when `infer` names no task.");
  options.add("inputs", inputs, "The keys that --input fills. Audio also gives KEY_length.");
  options.add("injectors", injectors, "Run in order, on one file at a time.");
  options.add("outputs", outputs, "What is written, each to a folder of its name.").required();
}

void TaskSpec::read(Node& node, const Place& place) {
  where = fmt::format("{}: {}", node.origin.place, place.path);
  read_table(node, place, *this);
}

}  // namespace lockstep
