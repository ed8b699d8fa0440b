#include "infer/windows.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/full.h>
#include <ATen/ops/maximum.h>

#include <algorithm>
#include <cmath>

#include "core/log.h"

namespace lockstep {
namespace {

int64_t count_of_length(const WindowLength& length, int64_t sample_rate, int64_t align) {
  const int64_t count =
      std::llround(length.value * static_cast<double>(length.is_seconds ? sample_rate : 1));
  return (count + align - 1) / align * align;
}

// Compares the results of a window and of a shorter one. Their difference leaves out the constant
// that padding adds or a convolution takes, as in the 1 + T / hop frames of a spectrogram.
std::optional<std::vector<Growth>> measured_growth(at::IntArrayRef full, at::IntArrayRef shorter,
                                                   size_t axes, int64_t units_less) {
  if (full.size() != shorter.size()) return std::nullopt;
  std::vector<Growth> growth;
  for (int64_t dim = 0; dim < std::ssize(full); ++dim) {
    const int64_t less = full[dim] - shorter[dim];
    if (less < 0 || less % units_less != 0) return std::nullopt;
    if (less > 0) growth.push_back({dim, less / units_less});
  }
  return growth.size() == axes ? std::optional(growth) : std::nullopt;
}

// A network that takes only one size must keep the input's axes, and scale them exactly.
std::optional<std::vector<Growth>> assumed_growth(at::IntArrayRef full, int64_t input_dims,
                                                  const std::vector<Cut>& cuts, int64_t units) {
  if (std::ssize(full) < input_dims - 1 || full.size() < 1 + cuts.size()) return std::nullopt;
  std::vector<Growth> growth;
  for (const Cut& cut : cuts) {
    const int64_t dim = std::ssize(full) - (input_dims - cut.dim);
    if (dim < 1 || full[dim] == 0 || full[dim] % units != 0) return std::nullopt;
    growth.push_back({dim, full[dim] / units});
  }
  return growth;
}

}  // namespace

void check_windows_suit_outputs(const TaskSpec& task) {
  if (!task.has_windows() || !task.window->join.empty()) return;
  for (const auto& [name, output] : task.outputs) {
    if (output.kind != "text") continue;
    fail_input(
        "{}: the text '{}' cannot be blended. Say window.join = \"KEY\" to blend the scores that "
        "it is decoded from, and to decode them once",
        task.where, name);
  }
}

WindowedTask::WindowedTask(const Recipe& recipe, const TaskSpec& task, TaskRunner& runner,
                           fs::path scratch_folder)
    : recipe_(recipe),
      task_(task),
      spec_(*task.window),
      runner_(runner),
      scratch_folder_(std::move(scratch_folder)) {}

std::vector<int64_t> WindowedTask::dims_to_cut(const LongInput& input) const {
  const InputPreparation& how = runner_.preparation(task_.windowed_input());
  const bool is_array = how.kind == StoreKind::kArray;
  const bool is_plane = is_array ? how.options.crop.size() == 2 : how.kind != StoreKind::kAudio;
  std::vector<int64_t> dims = spec_.axes;
  if (dims.empty() && is_plane) dims = {-2, -1};
  if (dims.empty()) dims = {is_array ? how.options.axis.value_or(-1) : -1};
  const int64_t rank = std::ssize(input.shape) - 1;
  for (int64_t& dim : dims) {
    if (dim < -rank || dim >= rank) {
      fail_input("it is {}, and has no axis {} to cut into windows",
                 format_shape(at::IntArrayRef(input.shape).slice(1)), dim);
    }
    dim += dim < 0 ? rank + 1 : 1;
  }
  std::ranges::sort(dims);
  dims.erase(std::ranges::unique(dims).begin(), dims.end());
  return dims;
}

WindowedTask::Grid WindowedTask::grid_of(const LongInput& input) const {
  const int64_t align = spec_.align;
  const int64_t size = count_of_length(spec_.size, input.sample_rate, align);
  const int64_t overlap = spec_.overlap ? count_of_length(*spec_.overlap, input.sample_rate, align)
                                        : size / 4 / align * align;
  if (overlap >= size) {
    fail_input("windows of {} overlap by {}, in multiples of {}; the overlap must be the smaller",
               size, overlap, align);
  }
  Grid grid;
  for (const int64_t dim : dims_to_cut(input)) {
    if (input.shape[dim] > size)
      grid.push_back(window_cuts(dim, input.shape[dim], size, overlap, align));
  }
  return grid;
}

WindowedTask::Pieces WindowedTask::run_window(const WorkItem& item, const LongInput& input,
                                              const std::vector<Cut>& cuts, int64_t number) {
  const InputWindow window{{input.read(cuts), input.sample_rate}, number};
  const State state = runner_.run(item, &window);
  Pieces pieces;
  for (const std::string& key : spec_.join)
    pieces[key] = {state.tensor(key), state.sample_rate(key)};
  for (const auto& [name, output] : task_.outputs) {
    if (spec_.join.empty()) pieces[name] = show_key(recipe_, name, output, state);
  }
  for (auto& [name, piece] : pieces) {
    const at::ScalarType type = piece.tensor.scalar_type();
    piece.tensor = piece.tensor.to(at::kCPU, c10::isReducedFloatingType(type) ? at::kFloat : type);
  }
  return pieces;
}

bool WindowedTask::is_blended(const std::string& piece) const {
  if (!spec_.join.empty()) return true;
  const ResultSpec& output = task_.outputs.at(piece);
  return !output.combine && output.kind != "spectrogram";
}

const WindowedTask::Layout& WindowedTask::layout_of(const WorkItem& item, const LongInput& input,
                                                    const std::vector<Cut>& cuts,
                                                    const Pieces& first) {
  std::vector<int64_t> key = input.shape;
  for (const Cut& cut : cuts) key[cut.dim] = -cut.length;
  if (const auto known = layouts_.find(key); known != layouts_.end()) return known->second;

  const int64_t units = cuts.front().length / spec_.align;
  std::vector<Cut> halved = cuts;
  for (Cut& cut : halved) cut.length -= units / 2 * spec_.align;
  Pieces probe;
  const bool blends = std::ranges::any_of(first, [&](auto& one) { return is_blended(one.first); });
  try {
    if (blends && units > 1) probe = run_window(item, input, halved, 0);
  } catch (const Error&) {
    probe.clear();  // The network takes only one size.
  }
  Layout layout;
  for (const auto& [name, piece] : first) {
    if (!is_blended(name)) continue;
    const at::IntArrayRef shape = piece.tensor.sizes();
    const auto growth = probe.empty() ? assumed_growth(shape, std::ssize(input.shape), cuts, units)
                                      : measured_growth(shape, probe.at(name).tensor.sizes(),
                                                        cuts.size(), units / 2);
    if (!growth) {
      fail_input(
          "'{}' is {} for a window of {}, and does not grow by a whole number for each {} of the "
          "input. If it has a frame for each hop or stride, state that as the window's `align` "
          "(--align). If its size is fixed, give its output combine = \"mean\" or \"max\"",
          name, format_shape(shape), cuts.front().length, spec_.align);
    }
    layout[name] = *growth;
  }
  return layouts_[key] = std::move(layout);
}

void WindowedTask::combine(const std::string& name, const Shown& piece, Pieces& combined) {
  const std::optional<std::string>& rule = task_.outputs.at(name).combine;
  const at::Tensor tensor = rule == "mean" ? piece.tensor.to(at::kDouble) : piece.tensor;
  const auto [found, is_first] = combined.try_emplace(name, Shown{tensor, piece.sample_rate});
  if (!rule && !std::exchange(has_noted_spectrogram_, true))
    log::info("The spectrogram of a long input shows its first window");
  if (is_first || !rule) return;
  at::Tensor& total = found->second.tensor;
  if (total.sizes() != tensor.sizes()) {
    fail_input("'{}' is {} for one window and {} for another, so they cannot be combined", name,
               format_shape(total.sizes()), format_shape(tensor.sizes()));
  }
  total = rule == "mean" ? total + tensor : at::maximum(total, tensor);
}

State WindowedTask::joined_state(
    const LongInput& input, const Layout& layout, const Pieces& first,
    const std::map<std::string, std::vector<at::Tensor>>& parts) const {
  State state;
  const auto set_length = [&](const std::string& key, int64_t length) {
    state.set(key + "_length", runner_.to_device(at::full({1}, length, at::kLong)));
  };
  if (input.sample_rate > 0) set_length(task_.windowed_input(), input.shape.back());
  for (const auto& [key, growth] : layout) {
    const at::Tensor whole = at::cat(parts.at(key), growth.front().dim);
    state.set(key, runner_.to_device(whole), first.at(key).sample_rate);
    if (growth.size() == 1) set_length(key, whole.size(growth.front().dim));
  }
  return state;
}

void WindowedTask::run_grid(const WorkItem& item, const LongInput& input, const Grid& grid,
                            ResultFiles& results, const std::function<void(double)>& report) {
  const int64_t columns = grid.size() > 1 ? std::ssize(grid.back()) : 1;
  const int64_t count = std::ssize(grid.front()) * columns;
  const auto cuts_of = [&](int64_t number) {
    std::vector<Cut> cuts = {grid.front()[number / columns]};
    if (grid.size() > 1) cuts.push_back(grid.back()[number % columns]);
    return cuts;
  };
  const Pieces first = run_window(item, input, cuts_of(0), 0);
  const Layout& layout = layout_of(item, input, cuts_of(0), first);
  std::map<std::string, std::vector<at::Tensor>> joined;
  std::map<std::string, GridBlender> blenders;
  for (const auto& entry : layout) {
    blenders.try_emplace(entry.first, entry.second, spec_.align, [&](const at::Tensor& part) {
      const auto& [name, growth] = entry;
      if (!spec_.join.empty()) return joined[name].push_back(part.clone());
      results.at(name).add({part, first.at(name).sample_rate}, growth.front().dim);
    });
  }

  Pieces combined;
  for (int64_t number = 0; number < count; ++number) {
    const std::vector<Cut> cuts = cuts_of(number);
    const Pieces pieces = number == 0 ? first : run_window(item, input, cuts, number);
    for (const auto& [name, piece] : pieces) {
      if (is_blended(name)) {
        blenders.at(name).add(piece.tensor, cuts);
      } else {
        combine(name, piece, combined);
      }
    }
    report(static_cast<double>(number + 1) / static_cast<double>(count));
  }
  for (auto& [name, blender] : blenders) blender.finish();
  for (auto& [name, total] : combined) {
    if (task_.outputs.at(name).combine == "mean") total.tensor = total.tensor / count;
    results.at(name).set(total);
  }
  if (spec_.join.empty()) return;
  State state = joined_state(input, layout, first, std::exchange(joined, {}));
  runner_.run_after_join(item, state);
  set_results(recipe_, task_, state, results);
}

void WindowedTask::run(const WorkItem& item, ResultFiles& results,
                       const std::function<void(double)>& report) {
  const std::string& key = task_.windowed_input();
  const TaskFile& file = *item.files[std::distance(task_.inputs.begin(), task_.inputs.find(key))];
  const InputPreparation& how = runner_.preparation(key);
  const bool is_spooled = can_spool(how);
  const LongInput input =
      is_spooled ? spool_audio(file, how, scratch_folder_) : long_input_of(runner_.load(key, file));
  if (is_spooled) runner_.check_shape(key, input.shape, file);
  if (const Grid grid = grid_of(input); !grid.empty())
    return run_grid(item, input, grid, results, report);
  const InputWindow whole{{input.read({}), input.sample_rate}};
  set_results(recipe_, task_, runner_.run(item, &whole), results);
}

}  // namespace lockstep
