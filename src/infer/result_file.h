#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/checksum.h"
#include "infer/outputs.h"
#include "infer/scratch_file.h"

namespace lockstep {

/// One result on its way to a file, which appears whole or not at all. It is given either whole or
/// in parts. A value that is not finite, or a shape that does not fit, is an `InputError`.
class ResultFile {
 public:
  /// `name` is that of the spec's table. Long audio and arrays wait in `scratch_folder`.
  ResultFile(std::string name, const OutputSpec& spec, fs::path file, fs::path scratch_folder);

  void set(Shown whole);
  /// Takes the next part of a CPU tensor along `dim`. Audio and arrays do not stay in memory, and
  /// pictures and masks stay only as what the file will hold.
  void add(const Shown& part, int64_t dim);

  /// Writes the file under a hidden name, and returns its checksum.
  uint64_t write();
  /// Gives the written file its name.
  void publish();

 private:
  void check_finite(const at::Tensor& tensor) const;
  void spool(const at::Tensor& part, int64_t dim);
  std::string encode_parts();
  std::string header_of_spooled() const;
  void copy_spooled(Checksum& hash);

  std::string name_;
  const OutputSpec& spec_;
  fs::path file_;
  fs::path scratch_folder_;
  std::optional<ScratchFile> written_;

  std::optional<std::string> bytes_;  // The file, once it is encoded in memory.
  std::vector<at::Tensor> parts_;     // The parts of a picture or a mask.
  int64_t dim_ = 0;                   // The dimension of `parts_` or `shape_` that grows.

  std::optional<ScratchFile> spool_;  // The parts of audio or an array, one after another.
  std::vector<uint64_t> part_ends_;
  std::vector<int64_t> shape_;
  bool has_floats_ = true;
  int64_t sample_rate_ = 0;
};

/// The files of one item, by the names of the task's outputs.
using ResultFiles = std::map<std::string, ResultFile>;

/// Gives each of the task's files what its output names in the state.
void set_results(const Recipe& recipe, const TaskSpec& task, const State& state,
                 ResultFiles& results);

}  // namespace lockstep
