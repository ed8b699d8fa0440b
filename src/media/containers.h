#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "media/format.h"

namespace lockstep {

/// Whether sound in this format is decoded by ffmpeg.
inline bool is_for_ffmpeg(Format format) {
  return format >= Format::kAac && format <= Format::kCaf;
}

/// Returns `count` bytes of a file from `offset`, all of which lie inside it.
using ReadBytes = std::function<std::string(uint64_t offset, size_t count)>;

/// Throws an `InputError` if a container of `size` bytes states that it has more, or if the chain
/// of its parts is broken. ffmpeg would decode what is left of it, often without a word.
void require_whole_container(Format format, uint64_t size, const ReadBytes& read);

}  // namespace lockstep
