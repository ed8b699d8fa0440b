#include "store/forms.h"

#include <algorithm>

namespace lockstep {

void Extremes::add(const ItemForm& form) {
  by_encoding_.try_emplace(form.encoding, form);
  by_axes_.try_emplace(form.shape.size(), form);
  if (by_label_.size() < 4 || form.label < std::next(by_label_.begin())->first ||
      form.label > std::next(by_label_.rbegin())->first) {
    by_label_.try_emplace(form.label, form);
    if (by_label_.size() > 4) by_label_.erase(std::next(by_label_.begin(), 2));
  }
  if (shortest_.size() < form.shape.size()) {
    shortest_.resize(form.shape.size(), form);
    longest_.resize(form.shape.size(), form);
  }
  for (size_t axis = 0; axis < form.shape.size(); ++axis) {
    if (form.shape[axis] < shortest_[axis].shape[axis]) shortest_[axis] = form;
    if (form.shape[axis] > longest_[axis].shape[axis]) longest_[axis] = form;
  }
}

std::vector<ItemForm> Extremes::forms() const {
  std::vector<ItemForm> all = shortest_;
  all.insert(all.end(), longest_.begin(), longest_.end());
  for (const auto& entry : by_encoding_) all.push_back(entry.second);
  for (const auto& entry : by_axes_) all.push_back(entry.second);
  for (const auto& entry : by_label_) all.push_back(entry.second);
  std::ranges::sort(all, {}, &ItemForm::item);
  all.erase(std::ranges::unique(all, {}, &ItemForm::item).begin(), all.end());
  return all;
}

bool have_one_shape(std::span<const ItemForm> extremes) {
  return std::ranges::all_of(
      extremes, [&](const ItemForm& form) { return form.shape == extremes.front().shape; });
}

}  // namespace lockstep
