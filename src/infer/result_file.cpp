#include "infer/result_file.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <cstring>

#include "core/file_system.h"
#include "core/text.h"
#include "media/array.h"
#include "media/audio.h"
#include "run/own_files.h"
#include "signal/picture.h"

namespace lockstep {
namespace {

// Makes the header of a marked, empty WAV file state `frames` frames of `frame_bytes` each.
std::string wav_header_for(std::string header, uint64_t frames, uint64_t frame_bytes) {
  const uint64_t data_bytes = frames * frame_bytes;
  if (header.size() + data_bytes > UINT32_MAX) {
    fail_input("{} samples are too many for a WAV file; write them as kind = \"array\"",
               format_count(static_cast<int64_t>(frames)));
  }
  const auto set = [&](size_t at, uint64_t value) {
    const auto number = static_cast<uint32_t>(value);
    std::memcpy(&header[at], &number, sizeof number);
  };
  set(4, header.size() - 8 + data_bytes);
  set(header.rfind("fact") + 8, frames);
  set(header.size() - 4, data_bytes);
  return header;
}

}  // namespace

ResultFile::ResultFile(std::string name, const OutputSpec& spec, fs::path file,
                       fs::path scratch_folder)
    : name_(std::move(name)),
      spec_(spec),
      file_(std::move(file)),
      scratch_folder_(std::move(scratch_folder)) {}

void ResultFile::check_finite(const at::Tensor& tensor) const {
  if (!tensor.is_floating_point()) return;
  // The check is in float32, as the file is, since a large float64 does not fit.
  const auto bad = tensor.to(at::kFloat).isfinite().logical_not().sum().item<int64_t>();
  if (bad > 0)
    fail_input("its result '{}' is not finite in {} of {} values", name_, bad, tensor.numel());
}

void ResultFile::set(Shown whole) {
  if (spec_.kind == "text") {
    bytes_ = encode_output(spec_, whole);
    return;
  }
  whole.tensor = whole.tensor.cpu();
  check_finite(whole.tensor);
  bytes_ = mark_as_own(encode_output(spec_, whole));
}

void ResultFile::add(const Shown& part, int64_t dim) {
  const at::Tensor& tensor = part.tensor;
  check_finite(tensor);
  const int64_t from_end = tensor.dim() - dim;
  if (spec_.kind == "array") return spool(tensor, dim);
  if (tensor.size(0) != 1 || from_end > (spec_.kind == "audio" ? 1 : 2)) {
    fail_input("its result '{}' is {} and grows along dimension {}, so it is no {}", name_,
               format_shape(tensor.sizes()), dim, spec_.kind);
  }
  if (spec_.kind == "audio") {
    const at::Tensor planar = audio_of(part);
    sample_rate_ = *part.sample_rate;
    return spool(planar.t(), 0);
  }
  dim_ = 2 - from_end;
  if (spec_.kind == "mask") return parts_.push_back(class_numbers_of(tensor)[0].to(at::kInt));
  Image image = picture_of(tensor.dim() == 3 ? tensor : tensor[0], spec_.range[0], spec_.range[1]);
  parts_.push_back(
      at::from_blob(image.pixels.data(), {image.height, image.width, 3}, at::kByte).clone());
}

void ResultFile::spool(const at::Tensor& part, int64_t dim) {
  if (!spool_) {
    spool_.emplace(ScratchFile::Nameless{scratch_folder_});
    dim_ = dim;
    shape_ = part.sizes().vec();
    shape_[dim] = 0;
    has_floats_ = part.is_floating_point();
  }
  const at::Tensor host = part.to(has_floats_ ? at::kFloat : at::kLong).contiguous();
  spool_->append({static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
  part_ends_.push_back(spool_->size());
  shape_[dim] += part.size(dim);
}

std::string ResultFile::encode_parts() {
  const at::Tensor whole = at::cat(std::exchange(parts_, {}), dim_);
  if (spec_.kind == "mask") return encode_output(spec_, {whole.unsqueeze(0)});
  const auto* pixels = whole.const_data_ptr<uint8_t>();
  return encode_png({whole.size(1), whole.size(0), {pixels, pixels + whole.numel()}});
}

std::string ResultFile::header_of_spooled() const {
  if (spec_.kind == "audio") {
    const std::string empty = encode_wav({.sample_rate = sample_rate_, .channels = shape_[1]});
    return wav_header_for(mark_as_own(empty), shape_[0], shape_[1] * sizeof(float));
  }
  // As for a whole result, a batch of one loses its first dimension.
  const std::vector<int64_t> shape(shape_.begin() + (shape_[0] == 1 && dim_ > 0 ? 1 : 0),
                                   shape_.end());
  return mark_as_own(
      encode_npy({has_floats_ ? ElementType::kFloat32 : ElementType::kInt64, shape, {}}));
}

// Each row of the dimensions before `dim_` has a run of bytes in every part.
void ResultFile::copy_spooled(Checksum& hash) {
  constexpr size_t kFlushBytes = 1 << 20;
  const auto rows =
      static_cast<uint64_t>(c10::multiply_integers(shape_.begin(), shape_.begin() + dim_));
  std::string block = header_of_spooled();
  const auto flush = [&] {
    hash.add(block);
    written_->append(block);
    block.clear();
  };
  for (uint64_t row = 0; row < rows; ++row) {
    uint64_t start = 0;
    for (const uint64_t end : part_ends_) {
      const uint64_t run = (end - start) / rows;
      block.resize(block.size() + run);
      spool_->read(start + (row * run), block.data() + (block.size() - run), run);
      if (block.size() >= kFlushBytes) flush();
      start = end;
    }
  }
  flush();
}

uint64_t ResultFile::write() {
  if (!parts_.empty()) bytes_ = mark_as_own(encode_parts());
  const std::string own_name = file_.filename();
  return with_retries([&] {
    written_.reset();
    written_.emplace(file_.parent_path() /
                     (".writing-" + to_hex(checksum(own_name.data(), own_name.size()))));
    Checksum hash;
    if (bytes_) {
      hash.add(*bytes_);
      written_->append(*bytes_);
    } else {
      copy_spooled(hash);
    }
    return hash.value();
  });
}

void ResultFile::publish() {
  written_->keep_as(file_);
}

void set_results(const Recipe& recipe, const TaskSpec& task, const State& state,
                 ResultFiles& results) {
  for (const auto& [name, output] : task.outputs)
    results.at(name).set(show_key(recipe, name, output, state));
}

}  // namespace lockstep
