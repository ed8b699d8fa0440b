#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "config/options.h"

namespace lockstep {

/// An option that holds a few equally long rows of finite numbers, written out or as the path of
/// a safetensors or NPY file. Reading puts a file's numbers in the place of its path, so that a
/// run keeps them in its recipe and a resume notices if they changed.
class NumberFile {
 public:
  /// `names` are the rows' names in a safetensors file.
  explicit NumberFile(std::vector<std::string> names) : names_(std::move(names)) {}

  bool given() const { return rows_.defined(); }
  /// Returns the numbers as float64 [rows, length], on the CPU.
  const at::Tensor& rows() const { return rows_; }

  static std::string type_name() { return "path or numbers"; }
  void read(Node& node, const Place& place);

 private:
  std::vector<std::vector<double>> load(const fs::path& file) const;

  std::vector<std::string> names_;
  at::Tensor rows_;
};

}  // namespace lockstep
