#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "core/random.h"
#include "nn/network.h"

namespace lockstep {

/// How a new network's tensors are made.
struct Init {
  Key key;                    ///< Each parameter draws from this key and its own name.
  at::TensorOptions options;  ///< Device and floating-point type.
  std::string name;           ///< The network's name in the recipe.
  bool is_average = false;    ///< Whether this is the copy that holds the EMA.
};

/// A native network: it owns the tensors that its layers register through a `Scope`.
class NativeNetwork : public Network {
 public:
  explicit NativeNetwork(const Init& init) : init_(init) {}
  NativeNetwork(const NativeNetwork&) = delete;
  NativeNetwork& operator=(const NativeNetwork&) = delete;

  NamedTensors parameters() const override { return parameters_; }
  NamedTensors buffers() const override { return buffers_; }
  std::vector<DerivedWeight*> derived_weights() const override;
  void set_training(bool training) override { training_ = training; }
  bool training() const { return training_; }

 private:
  friend class Scope;
  Init init_;
  NamedTensors parameters_;
  NamedTensors buffers_;
  std::vector<std::unique_ptr<DerivedWeight>> derived_;
  bool training_ = true;
};

/// A prefix in a network's names, such as "blocks.0.": `Conv conv(Scope(*this) / "blocks" / i)`.
/// Starting values depend on the key and the full name alone, not on the device or the order.
class Scope {
 public:
  explicit Scope(NativeNetwork& network) : network_(&network) {}
  Scope operator/(const std::string& name) const;
  Scope operator/(int64_t index) const { return *this / std::to_string(index); }

  std::string full_name(const std::string& name) const { return prefix_ + name; }
  Key key(const std::string& name) const { return network_->init_.key.fold(full_name(name)); }
  const at::TensorOptions& options() const { return network_->init_.options; }
  const NativeNetwork& network() const { return *network_; }

  /// Each registers a tensor, on the network's device and in its type, and returns it.
  at::Tensor parameter(const std::string& name, const at::Tensor& start) const;
  at::Tensor constant(const std::string& name, at::IntArrayRef shape, double value) const;
  at::Tensor uniform(const std::string& name, at::IntArrayRef shape, double bound) const;  // ±bound
  at::Tensor normal(const std::string& name, at::IntArrayRef shape, double deviation) const;
  at::Tensor buffer(const std::string& name, const at::Tensor& start) const;

  /// Registers a derived weight, which the network then owns, and computes its first value.
  template <class T, class... Args>
  T* derive(const std::string& name, Args&&... args) const {
    auto weight = std::make_unique<T>(std::forward<Args>(args)...);
    T* kept = weight.get();
    adopt(name, std::move(weight));
    return kept;
  }

 private:
  void adopt(const std::string& name, std::unique_ptr<DerivedWeight> weight) const;

  NativeNetwork* network_;
  std::string prefix_;
};

}  // namespace lockstep
