#include "pipeline/items.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"

namespace lockstep {

std::string item_of_sample(const Context& context, const std::string& data_key, int64_t sample) {
  // A table's name may hold an underscore too, so the longest that starts the key is taken.
  auto first = context.items.end();
  for (size_t end = data_key.size(); first == context.items.end() && end != std::string::npos;
       end = end == 0 ? std::string::npos : data_key.rfind('_', end - 1)) {
    const std::string start = data_key.substr(0, end) + ": ";
    first = std::ranges::find_if(context.items,
                                 [&](const std::string& item) { return item.starts_with(start); });
  }
  if (first == context.items.end()) first = context.items.begin();
  return sample < context.items.end() - first ? first[sample] : "";
}

void refuse_samples(const Context& context, const at::Tensor& wrong, const std::string& data_key,
                    const std::function<std::string(const std::string& item)>& explain) {
  if (!wrong.is_cpu()) {
    context.refuse_if(wrong.any(),
                      explain(fmt::format("one of {}", fmt::join(context.items, ", "))));
    return;
  }
  const at::Tensor flat = wrong.contiguous();
  const auto flags = host_values<bool>(flat);
  const auto found = std::ranges::find(flags, true);
  if (found == flags.end()) return;
  const int64_t sample = (found - flags.begin()) * wrong.size(0) / wrong.numel();
  const std::string item = item_of_sample(context, data_key, sample);
  throw InputError(explain(item.empty() ? fmt::format("sample {}", sample) : item));
}

}  // namespace lockstep
