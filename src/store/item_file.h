#pragma once

#include <string>

#include "core/files.h"

namespace lockstep {

/// Saves a PNG, WAV or NPY file with a comment that says where it came from. An existing file
/// without that comment may be the item's original, so replacing it is an `InputError`.
void write_item_file(const fs::path& file, std::string bytes);

}  // namespace lockstep
