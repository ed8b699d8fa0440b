#pragma once

#include "store/pack/label_classes.h"

namespace lockstep {

/// Throws an `InputError` if the labels look like lists of tags, and not like one class an item.
/// A name such as "tench, Tinca tinca" passes, since no other label is made of its parts.
void refuse_tag_lists(const LabelPlaces& labels);

}  // namespace lockstep
