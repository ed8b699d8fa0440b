#pragma once

#include <map>
#include <string>

#include "core/tensor/python.h"
#include "core/tensor/result_choice.h"
#include "nn/network.h"
#include "nn/recompute.h"

namespace lockstep {

/// A live `torch.nn.Module`. Its other half is python/lockstep/bridge/network.py.
class PythonNetwork final : public Network, public NamedResults, public Segmented {
 public:
  /// `arguments` make that other half.
  PythonNetwork(const Values& arguments, at::Device device);

  NamedTensors parameters() const override { return parameters_; }
  NamedTensors buffers() const override { return buffers_; }
  std::map<std::string, std::string> aliases() const override;
  void set_training(bool training) override { training_ = training; }

  bool takes_keywords() const override { return true; }
  /// Python binds the arguments, so this lists none. It throws if there is no such method.
  std::vector<std::string> argument_names(const std::string& method) const override;
  Values call(const std::string& method, const Values& arguments) override;
  Values call_choosing(const std::string& method, const Values& arguments,
                       const ResultChoice& choice) override;

  /// Lists every parameter and buffer, with the buffers that the `state_dict` leaves out.
  std::vector<at::Tensor> all_tensors() const;
  /// Returns the JSON of its `Layout`, with no frozen weights listed.
  std::string layout() const;
  /// Whether a factory made it, which can make its frozen weights again.
  bool can_be_rebuilt() const;

 private:
  python::Object module_;
  at::Device device_;
  NamedTensors parameters_;
  NamedTensors buffers_;
  bool training_ = true;
};

}  // namespace lockstep
