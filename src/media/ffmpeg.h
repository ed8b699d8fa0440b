#pragma once

#include <string_view>

#include "media/audio_codecs.h"
#include "media/containers.h"

/// Sound in the formats of `is_for_ffmpeg` is decoded by the `ffmpeg` on the PATH. It is given an
/// open file and a fixed demuxer, and never a name, so a file cannot steer it anywhere else.
namespace lockstep {

/// The reason for a file that was refused for want of the program starts with this.
inline constexpr std::string_view kNeedsFfmpeg = "needs ffmpeg";

bool has_ffmpeg();

// These decode the first sound track. A bad file is an `InputError`. A program that cannot run, or
// that is stopped from outside, says nothing of the file, and is an `Error`.

void decode_with_ffmpeg(std::string_view bytes, Format format, Downmix& out);
void decode_with_ffmpeg(const InputFile& file, Format format, Downmix& out);

}  // namespace lockstep
