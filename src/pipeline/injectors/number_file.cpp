#include "pipeline/injectors/number_file.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include "core/tensor/safetensors.h"
#include "media/array.h"

namespace lockstep {

std::vector<std::vector<double>> NumberFile::load(const fs::path& file) const {
  std::vector<at::Tensor> tensors;
  if (file.extension() == ".safetensors") {
    const SafetensorsFile stored(file);
    for (const std::string& name : names_) tensors.push_back(stored.read(name));
  } else if (file.extension() == ".npy") {
    const Array array = read_array(file);
    const at::Tensor all = at::tensor(array.values(), at::kDouble).view(array.shape);
    tensors = all.dim() == 2 ? all.unbind() : std::vector{all};
  } else {
    fail_input(
        "must be a .safetensors or .npy file, but is {}; a PyTorch pickle converts with "
        "numpy.save(\"new.npy\", torch.load(old))",
        file.string());
  }
  std::vector<std::vector<double>> rows;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.dim() != 1 || !tensor.isfinite().all().item<bool>()) {
      fail_input("{} must hold vectors of finite numbers, but holds {}{}", file.string(),
                 Value(tensor).describe(), tensor.dim() == 1 ? " with NaN or infinity" : "");
    }
    const at::Tensor values = tensor.to(at::kDouble).contiguous();
    rows.emplace_back(values.data_ptr<double>(), values.data_ptr<double>() + values.numel());
  }
  return rows;
}

void NumberFile::read(Node& node, const Place& place) {
  std::vector<std::vector<double>> rows;
  const size_t problems = place.problems.count();
  if (node.as<Node::Array>() == nullptr) {
    fs::path file;
    OptionType<fs::path>::read(node, place, file);
    rows = load(file);
  } else if (names_.size() == 1) {
    read_option(node, place, rows.emplace_back());
  } else {
    read_option(node, place, rows);
  }
  if (place.problems.count() > problems) return;

  if (rows.size() != names_.size()) {
    fail_input("must hold a row for each of: {}; but holds {}", fmt::join(names_, ", "),
               rows.size());
  }
  for (const std::vector<double>& row : rows) {
    if (row.empty()) fail_input("must hold numbers, but has an empty row");
    if (row.size() == rows[0].size()) continue;
    fail_input("must hold rows of one length, but has {} and {}", rows[0].size(), row.size());
  }
  std::vector<at::Tensor> tensors;
  for (const std::vector<double>& row : rows) tensors.push_back(at::tensor(row, at::kDouble));
  rows_ = at::stack(tensors);
  node.data = names_.size() == 1 ? OptionType<std::vector<double>>::show(rows[0])->data
                                 : OptionType<decltype(rows)>::show(rows)->data;
}

}  // namespace lockstep
