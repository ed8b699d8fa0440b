#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "engine/runner.h"
#include "media/image.h"

// `check --preview`: the first training samples, as the networks and the losses will get them.
namespace lockstep {

struct PreviewSample {
  std::vector<std::pair<std::string, Image>> pictures;      ///< Each has a title.
  std::vector<std::pair<std::string, std::string>> sounds;  ///< Each is a key and a WAV file.
  std::vector<std::string> captions;                        ///< Its items, labels and fields.
};

struct Preview {
  std::vector<PreviewSample> samples;
  std::map<int64_t, Image> mask_colours;  ///< One pixel for each class that a mask shows.
  std::set<std::string> notes;            ///< What a reader must know to trust the pictures.
};

/// Runs the run's first micro-batches as training would, up to the first call of a network,
/// and draws the keys that are read from there on. The injectors must have their statistics.
Preview make_preview(const Recipe& recipe, const Dataset& data, const Runner& runner);

/// Draws all samples with their captions as one picture.
Image contact_sheet(const Preview& preview);

/// Throws an `InputError` unless `path` can be a preview's folder, or its one PNG file.
void check_preview_path(const fs::path& path);
/// Writes the sheet to a `path` that ends in .png, and otherwise the sheet, the sounds and a page
/// into that folder. It replaces only lockstep's own files. Returns a line that says what to open.
std::string write_preview(const Preview& preview, const fs::path& path);

}  // namespace lockstep
