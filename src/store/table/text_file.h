#pragma once

#include <string>
#include <string_view>

#include "core/files.h"

namespace lockstep {

/// How a text file's bytes are to be read where they have no byte-order mark.
struct TextEncoding {
  std::string name = "UTF-8";  ///< Any that iconv knows.
  /// The command-line option that sets `name`, for messages; empty where there is none.
  std::string_view option;
};

/// A text file as UTF-8 with "\n" line ends. Nothing is guessed: bytes that are not valid in the
/// encoding are an `InputError` that names their line, and so is a workbook or other binary file.
std::string read_text_file(const fs::path& file, const TextEncoding& encoding = {});

}  // namespace lockstep
