#include "pipeline/padding_tracer.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "core/error.h"
#include "core/tensor/map_tensors.h"

namespace lockstep {

struct TracedInput {
  at::Tensor tensor;
  Padding padding;
};

namespace {

constexpr size_t kMostTracedSizes = 50'000;
constexpr int64_t kWholeSample = int64_t{1} << 40;  // A multiple that no length reaches.

std::vector<TracedInput> traced_inputs(const State& inputs) {
  std::vector<TracedInput> all;
  for (const std::string& key : inputs.keys()) {
    const Paddings paddings = inputs.paddings(key);
    const std::vector<at::Tensor> tensors = inputs.at(key).tensors();
    for (size_t i = 0; i < tensors.size(); ++i)
      all.push_back({tensors[i], paddings.empty() ? Padding() : paddings[i]});
  }
  return all;
}

bool holds_a_text_each(const Value& value, int64_t samples) {
  return value.is_list() && std::ssize(value.list()) == samples &&
         std::ranges::all_of(value.list(), &Value::is_string);
}

bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.is_alias_of(b) && a.storage_offset() == b.storage_offset() && a.sizes() == b.sizes() &&
         a.strides() == b.strides();
}

// Says whether `x` has the input's padded sizes in the same dimensions, and in no others.
bool keeps_padded_sizes(const TracedInput& input, const at::Tensor& x) {
  if (x.dim() != input.tensor.dim() || x.size(0) != input.tensor.size(0)) return false;
  for (const auto& [padded, lengths] : input.padding.lengths()) {
    if (x.size(padded) != input.tensor.size(padded)) return false;
    for (int64_t dim = 1; dim < x.dim(); ++dim) {
      if (!input.padding.lengths().contains(dim) && x.size(dim) == x.size(padded)) return false;
    }
  }
  return true;
}

// Finds the padded dimension by its size, for a producer that accepts only one size of input.
Padding padding_by_size(const TracedInput& input, const at::Tensor& x) {
  Padding padding;
  if (input.padding.lengths().size() != 1 || x.size(0) != input.tensor.size(0)) return padding;
  const auto& [padded, lengths] = *input.padding.lengths().begin();
  const at::IntArrayRef sizes = x.sizes().slice(1);
  const int64_t size = input.tensor.size(padded);
  if (std::ranges::count(sizes, size) == 1)
    padding.set(1 + (std::ranges::find(sizes, size) - sizes.begin()), lengths, size);
  return padding;
}

[[noreturn]] void fail_untraceable(const std::string& name, const at::Tensor& x, int64_t samples) {
  fail_input(
      "{} is {} and holds padding, which can be told apart only if its first dimension has the {} "
      "samples; keep that dimension, or give the data a `crop`",
      name, Value(x).describe(), samples);
}

// `alone` holds each sample's shape when it is run without its padding, and `whole` that with it.
Padding locate_padding(const std::string& name, const at::Tensor& x, std::vector<int64_t> whole,
                       std::vector<std::vector<int64_t>> alone) {
  const int64_t samples = std::ssize(alone);
  if (std::ranges::count(alone, whole) == samples) return {};
  const auto restore_rank = [&](std::vector<int64_t>& shape) {
    // A `squeeze` drops the dimension of a batch of one.
    if (std::ssize(shape) + 1 == x.dim()) shape.insert(shape.begin(), 1);
    if (std::ssize(shape) != x.dim()) fail_untraceable(name, x, samples);
  };
  restore_rank(whole);
  std::ranges::for_each(alone, restore_rank);

  Padding padding;
  int64_t rows = 0;
  for (const auto& shape : alone) rows += shape[0];
  for (int64_t dim = 1; dim < x.dim(); ++dim) {
    std::vector<int64_t> lengths;
    for (const auto& shape : alone) lengths.push_back(shape[dim]);
    if (std::ranges::count(lengths, whole[dim]) == samples) continue;
    if (x.size(0) != samples) fail_untraceable(name, x, samples);
    padding.set(dim, at::tensor(lengths, at::kLong), x.size(dim));
  }
  // As many rows as the samples give alone are either one each, or their true parts end to end.
  if (rows != x.size(0)) fail_untraceable(name, x, samples);
  return padding;
}

}  // namespace

struct PaddingTracer::Job {
  const std::string& producer;
  const std::string& name;
  const State& inputs;
  const Run& run;
  std::vector<at::Tensor> results;
  std::vector<TracedInput> padded;

  int64_t samples() const { return padded.front().tensor.size(0); }
  int64_t longest() const {
    const at::Tensor lengths = padded.front().padding.lengths().begin()->second.cpu();
    const auto all = host_values(lengths);
    return std::ranges::max_element(all) - all.begin();
  }

  // Returns the inputs of one sample, each true length rounded up to `multiple`. `whole` says
  // whether that gave the sizes of the longest sample with all its padding.
  State sample(int64_t index, int64_t multiple, bool& whole) const {
    whole = true;
    State one;
    for (const std::string& key : inputs.keys()) {
      if (const Value& value = inputs.at(key); holds_a_text_each(value, samples())) {
        // What is made of a text, such as its tokens, may be of any size.
        const Value& text = value.list()[index];
        whole = whole && text.string() == value.list()[longest()].string();
        one.set(key, Values{text});
        continue;
      }
      const Paddings paddings = inputs.paddings(key);
      size_t next = 0;
      const auto cut = [&](const at::Tensor& x) {
        const Padding padding = paddings.empty() ? Padding() : paddings[next++];
        if (x.dim() == 0 || x.size(0) != samples()) return x;
        const at::Tensor own = padding.crop(x, index);
        at::Tensor part = x.narrow(0, index, 1);
        for (const auto& [dim, lengths] : padding.lengths()) {
          const int64_t size = (own.size(dim) + multiple - 1) / multiple * multiple;
          if (size >= x.size(dim)) continue;
          part = part.narrow(dim, 0, size);
          whole = false;
        }
        return part.contiguous();
      };
      one.set(key, map_value(inputs.at(key), cut), inputs.sample_rate(key));
    }
    return one;
  }
};

Paddings PaddingTracer::trace(const std::string& producer, const std::string& name,
                              const State& inputs, const Value& result, const Run& run) {
  Job job{producer, name, inputs, run, result.tensors()};
  const std::vector<TracedInput> all = traced_inputs(inputs);
  for (const TracedInput& input : all) {
    if (!input.padding.empty()) job.padded.push_back(input);
  }
  if (job.padded.empty()) return {};

  Paddings paddings(job.results.size());
  std::vector<size_t> open;
  for (size_t i = 0; i < job.results.size(); ++i) {
    const at::Tensor& x = job.results[i];
    const auto same =
        std::ranges::find_if(all, [&](const auto& input) { return is_same_view(input.tensor, x); });
    const auto agrees = [&](const TracedInput& input) {
      return keeps_padded_sizes(input, x) && input.padding.equals(job.padded.front().padding);
    };
    if (same != all.end()) {
      paddings[i] = same->padding;
    } else if (std::ranges::all_of(job.padded, agrees) && !agrees_by_chance(job, i)) {
      paddings[i] = job.padded.front().padding;
    } else if (x.numel() > 1 && !x.sizes().equals({job.samples()})) {
      open.push_back(i);
    }
  }
  if (!open.empty()) measure(job, open, paddings);
  return paddings;
}

// Scores [B, frames, classes] of an input [B, bands, L] seem to keep its padded size in the one
// batch where L is the number of classes. A shorter sample shows which dimension really follows.
bool PaddingTracer::agrees_by_chance(const Job& job, size_t result) {
  const TracedInput& input = job.padded.front();
  const at::Tensor& x = job.results[result];
  const std::string id = fmt::format("{} {}", job.producer, result);
  if (x.sizes() == input.tensor.sizes() || keepers_.contains(id)) return false;
  const auto& [padded, lengths] = *input.padding.lengths().begin();
  if (!lengths.is_cpu()) return false;  // Reading them would make the host wait.
  const auto all = host_values(lengths);
  const auto alone = shapes_alone(job, std::ranges::min_element(all) - all.begin());
  if (!alone || std::ssize((*alone)[result]) != x.dim()) return false;
  const at::IntArrayRef shape = (*alone)[result];
  if (shape[padded] == x.size(padded)) return shape.slice(1) != x.sizes().slice(1);
  keepers_.insert(id);
  return false;
}

void PaddingTracer::measure(const Job& job, const std::vector<size_t>& open, Paddings& paddings) {
  if (known_.size() + refused_.size() > kMostTracedSizes) *this = {};
  bool ignored = false;
  Shapes whole;
  try {
    whole = shapes_of(job, job.sample(job.longest(), kWholeSample, ignored));
  } catch (const InputError& error) {
    fail_input("to find the padding of {}, one sample is run alone, but that fails: {}", job.name,
               error.what());
  }
  std::vector<Shapes> alone;
  bool shrinks = false;
  for (int64_t sample = 0; sample < job.samples(); ++sample) {
    const std::optional<Shapes> shapes = shapes_alone(job, sample);
    shrinks = shrinks || shapes.has_value();
    alone.push_back(shapes.value_or(whole));
  }
  for (const size_t i : open) {
    std::vector<std::vector<int64_t>> shapes;
    for (const Shapes& of_sample : alone) shapes.push_back(of_sample[i]);
    paddings[i] = shrinks ? locate_padding(job.name, job.results[i], whole[i], shapes)
                          : padding_by_size(job.padded.front(), job.results[i]);
  }
}

// A network may refuse a size that is too small or that its strides do not divide, so this tries
// ever rounder ones. It gives nothing if only the padded size will do.
std::optional<PaddingTracer::Shapes> PaddingTracer::shapes_alone(const Job& job, int64_t sample) {
  for (int64_t multiple = 1; multiple < kWholeSample; multiple *= 2) {
    bool whole = false;
    const State inputs = job.sample(sample, multiple, whole);
    if (whole) break;
    try {
      return shapes_of(job, inputs);
    } catch (const InputError&) {
      continue;
    }
  }
  return std::nullopt;
}

const PaddingTracer::Shapes& PaddingTracer::shapes_of(const Job& job, const State& sample) {
  std::string sizes = job.producer;
  for (const std::string& key : sample.keys()) sizes += sample.at(key).describe();
  if (const auto found = known_.find(sizes); found != known_.end()) return found->second;
  if (const auto found = refused_.find(sizes); found != refused_.end())
    throw InputError(found->second);
  try {
    Shapes shapes;
    for (const at::Tensor& x : job.run(sample).tensors()) shapes.push_back(x.sizes().vec());
    if (shapes.size() != job.results.size())
      fail_input("it gives {} tensors, and not {}", shapes.size(), job.results.size());
    return known_[sizes] = std::move(shapes);
  } catch (const InputError& error) {
    refused_[sizes] = error.what();
    throw;
  }
}

}  // namespace lockstep
