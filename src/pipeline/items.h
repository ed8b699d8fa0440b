#pragma once

// Helpers with which injectors and losses blame the item that a wrong value came from.

#include <functional>
#include <string>

#include "pipeline/context.h"

namespace lockstep {

/// Returns "TABLE: name" for one sample of the loader's key `data_key`, such as "speech_text". Any
/// other key is taken to come from the first table. Returns "" if the items are unknown.
std::string item_of_sample(const Context& context, const std::string& data_key, int64_t sample);

/// Ends the run with an `InputError` if any element of `wrong`, which is bool [B, ...], is true.
/// `explain` is given the words that name the item. It never waits for a device: if `wrong` is on
/// one, the error comes when the metrics are next read, and names the micro-batch's items.
void refuse_samples(const Context& context, const at::Tensor& wrong, const std::string& data_key,
                    const std::function<std::string(const std::string& item)>& explain);

}  // namespace lockstep
