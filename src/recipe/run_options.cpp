#include "recipe/run_options.h"

#include <algorithm>
#include <cmath>

namespace lockstep {

void EarlyStopOptions::declare(Options& o) {
  o.add("metric", metric, "A key of the validation lines in metrics.jsonl.");
  o.add("mode", mode,
        "Whether its least or greatest value is best; by default as suits the metric.")
      .one_of({"min", "max"});
  o.add("patience", patience, "This many validations in a row without a gain end the run.")
      .required()
      .at_least(1);
  o.add("min_delta", min_delta, "A gain must be greater than this.").at_least(0);
}

int64_t steps_of_epochs(double epochs, int64_t epoch_items, int64_t batch) {
  constexpr double kMostSamples = 1e18;
  // The samples are rounded first, since 0.1 epochs of 30 items would otherwise be more than 3.
  const int64_t samples =
      std::llround(std::clamp(epochs * static_cast<double>(epoch_items), 1.0, kMostSamples));
  return ((samples - 1) / batch) + 1;
}

void RunOptions::declare(Options& o) {
  using enum OnResume;
  o.add("seed", seed, "Every random draw follows from this.").on_resume(kRefuse);
  o.add("steps", stated_steps, "The run ends after this many. State this or `epochs`.")
      .at_least(1)
      .on_resume(kFree);
  o.add("epochs", epochs,
        "The run ends after this many passes over the training items of its largest table, rounded "
        "up to a whole step. It may be a fraction.")
      .above(0)
      .on_resume(kFree);
  o.add("epoch_items", epoch_items,
        "The items of an epoch, as a run records them beside `epochs`. Training counts them anew.")
      .at_least(1)
      .on_resume(kFree);
  o.add("early_stop", early_stop,
        "Ends the run once a validation metric has stopped improving, and keeps its best step.")
      .on_resume(kFree);
  o.add("first_step", first_step,
        "The steps that were done elsewhere. Schedules and the order of samples go on from there.")
      .at_least(0)
      .on_resume(kRefuse);
  o.add("batch", batch, "Samples in one step, over all ranks.")
      .required()
      .at_least(1)
      .on_resume(kRefuse);
  o.add("micro_batch", micro_batch, "Samples in one forward pass; it must divide `batch`.")
      .required()
      .at_least(1);
  o.add("exact", exact, "Gives the same bits on any number of ranks.");
  o.add("precision", precision,
        "What networks compute in. Weights, data and losses stay in float32, but for fp64, which "
        "is for checking. On a GPU, fp32 lets convolutions use TF32, as PyTorch does; ieee forbids "
        "that.")
      .one_of({"fp32", "ieee", "tf32", "bf16", "fp16", "fp64"});
  o.add("tuned", tuned,
        "False leaves all arithmetic and memory on a CPU to PyTorch: no tuned operator, kernel, "
        "optimiser loop or allocator.");
  o.add("cudnn_benchmark", cudnn_benchmark,
        "Lets cuDNN time its algorithms for each new shape, which pays where shapes do not vary.")
      .on_resume(kFree);
  o.add("device", device, "\"auto\" takes GPUs where there are any.")
      .one_of({"auto", "cpu", "cuda"})
      .on_resume(kFree);
  o.add("threads", threads,
        "Compute threads of each rank. By default its share of the cores, or 1 in exact mode.")
      .at_least(1)
      .at_most(4096)
      .on_resume(kFree);
  o.add("loader_threads", loader_threads,
        "Threads of each rank that prepare samples. By default 1 on a CPU; with a GPU, its spare "
        "cores, up to 8.")
      .at_least(0)
      .at_most(4096)
      .on_resume(kFree);
  o.add("time_limit", time_limit, "Saves and exits with code 75 before this much time has passed.")
      .on_resume(kFree);
  o.add("timeout", timeout, "A rank that keeps the others waiting for longer ends the job.")
      .on_resume(kFree);
  o.add("bucket_mb", bucket_mb, "The size of one all-reduce, in MiB.")
      .above(0)
      .at_most(2000)
      .on_resume(kFree);
  o.add("compress_gradients", compress_gradients, "Sends gradients as bfloat16: half the bytes.");
  o.add("shard_optimizer", shard_optimizer,
        "Each rank keeps and updates its shard of the optimisers' state.")
      .on_resume(kFree);
  o.add("max_skips", max_skips, "This many steps in a row with a non-finite gradient end the run.")
      .at_least(1)
      .on_resume(kFree);
  o.add(
       "max_bad_blocks", max_bad_blocks,
       "Other items stand in for those in up to this many damaged blocks of the stores. Exact mode "
       "allows none.")
      .at_least(0)
      .on_resume(kFree);
  o.add("audit_every", audit_every,
        "Steps between audits, in which other ranks recompute a micro-batch of each rank; 0 for "
        "none. By default 200 in exact mode, and otherwise 0.")
      .at_least(0)
      .on_resume(kFree);
  o.add("check_replicas_every", check_replicas_every,
        "Steps between comparisons of the ranks' weights; 0 for none.")
      .at_least(0)
      .on_resume(kFree);
}

void RunOptions::read(Node& node, const Place& place) {
  read_table(node, place, *this);
  if (!epochs) node.erase("epoch_items");
  steps = stated_steps.value_or(first_step + 1);
  if (epochs && epoch_items && batch > 0) steps = steps_of_epochs(*epochs, *epoch_items, batch);
}

std::string RunOptions::length_text() const {
  return epochs ? fmt::format("{} ({} steps)", *epochs, steps) : std::to_string(steps);
}

void RunOptions::validate() const {
  if (!stated_steps && !epochs)
    fail_input("'steps' is missing. State how long the run is, as 'steps' or as 'epochs'");
  if (stated_steps && epochs) {
    fail_option("epochs", "is {}, but run.steps is {} too; state only one of them", *epochs,
                *stated_steps);
  }
  if (batch % micro_batch != 0) {
    fail_option("batch", "is {}, but must be a multiple of run.micro_batch, which is {}", batch,
                micro_batch);
  }
  if (stated_steps && first_step >= *stated_steps) {
    fail_option("first_step", "is {}, so with run.steps = {} nothing would be trained", first_step,
                *stated_steps);
  }
  if (cudnn_benchmark && exact) {
    fail_option(
        "cudnn_benchmark",
        "chooses algorithms by timing them, so the bits would vary; turn it off, or run.exact");
  }
  if (compress_gradients && exact) {
    fail_option("compress_gradients",
                "rounds each rank's own sum, so the result would depend on the number of ranks; "
                "turn it off, or run.exact");
  }
}

std::optional<at::ScalarType> RunOptions::half_type() const {
  if (precision == "bf16") return at::kBFloat16;
  return precision == "fp16" ? std::optional(at::kHalf) : std::nullopt;
}

void RunOptions::check_ranks(int64_t ranks) const {
  if (ranks <= micro_batches()) return;
  fail_input(
      "{} ranks are more than the {} micro-batches of a step (run.batch {} / run.micro_batch {}); "
      "use at most {} ranks, a larger run.batch or a smaller run.micro_batch",
      ranks, micro_batches(), batch, micro_batch, micro_batches());
}

void CheckpointOptions::Best::declare(Options& o) {
  o.add("metric", metric, "A key of the validation lines in metrics.jsonl.");
  o.add("mode", mode,
        "Whether its least or greatest value is best; by default as suits the metric.")
      .one_of({"min", "max"});
}

void CheckpointOptions::Interval::read(Node& node, const Place& place) {
  if (const auto* text = node.as<std::string>(); text != nullptr && *text == "auto") return;
  Duration duration;
  OptionType<Duration>::read(node, place, duration);
  seconds = duration.seconds;
}

void CheckpointOptions::declare(Options& o) {
  o.add("every", every, "Steps between checkpoints; with 0, only when the run stops.").at_least(0);
  o.add("interval", interval,
        "Also saves once this much time has passed since the last save. \"auto\" follows from the "
        "cost of a save and the failures seen, and is off where `every` is 0.");
  o.add("keep", keep, "How many of the newest are kept.").at_least(1);
  o.add("keep_every", keep_every, "Also saves, and keeps for good, each step that this divides.")
      .at_least(0);
  o.add("best", best, "Also saves and keeps the step with the best validation metric.");
}

void ValidationOptions::declare(Options& o) {
  o.add("every", every,
        "Steps between validations; one also follows the last step. 0 for none at all.")
      .at_least(0);
}

}  // namespace lockstep
