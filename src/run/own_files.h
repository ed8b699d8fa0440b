#pragma once

#include <string>

#include "core/files.h"

/// A command replaces only files that lockstep wrote. It knows them by a mark inside the file,
/// which follows it when it is moved, and goes when another program saves it.
namespace lockstep {

/// Adds the mark to the bytes of a PNG, WAV or NPY file from our own encoders.
std::string mark_as_own(std::string bytes);

/// Throws an `InputError` if anything but a marked or an empty file lies at `path`.
void check_may_replace(const fs::path& path);

/// Throws an `InputError` if anything lies at `path` but an empty file or safetensors with `key` in
/// their metadata. `what` names such a file in the message.
void check_may_replace_tensors(const fs::path& path, const std::string& key,
                               const std::string& what);

}  // namespace lockstep
