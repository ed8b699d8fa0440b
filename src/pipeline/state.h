#pragma once

#include <functional>
#include <future>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/tensor/value.h"
#include "pipeline/padding.h"

namespace lockstep {

/// The named values of one micro-batch. Copies share tensors, so nothing may change one in place.
class State {
 public:
  bool has(const std::string& key) const { return entries_.contains(key); }
  /// A missing key, or a value of the wrong kind, throws `InputError`.
  const Value& at(const std::string& key) const { return entry(key).value; }
  const at::Tensor& tensor(const std::string& key) const;

  /// `sample_rate` marks the value as audio of that many hertz. Whatever else was known of the key
  /// is forgotten.
  void set(const std::string& key, Value value, std::optional<int64_t> sample_rate = {});
  /// The sample rate is known for audio from a store or a file, and injectors pass it on.
  std::optional<int64_t> sample_rate(const std::string& key) const;

  /// Says how a key's one tensor is padded, or that it is not. Where an injector does not say, the
  /// engine finds out from its inputs: see `PaddingTracer`.
  void set_padding(const std::string& key, Padding padding);
  /// Says how each of a key's tensors is padded. `find` is called once, when that is first needed.
  void defer_paddings(const std::string& key, std::function<Paddings()> find);
  /// Says whether `set_padding` or `defer_paddings` was called for the key since `set`.
  bool knows_padding(const std::string& key) const;
  /// Says whether the key, or without one any key, may hold padding. Neither runs a network.
  bool has_padding(const std::string& key) const;
  bool has_padding() const;
  Paddings paddings(const std::string& key) const;
  /// Returns the padding of the key's first tensor.
  Padding padding(const std::string& key) const;

  /// Keeps a CPU tensor with the key's values. `data_key` names it in the loader's micro-batch.
  void set_host_copy(const std::string& key, at::Tensor values, std::string data_key = {});
  /// Returns the key's copy on the CPU if it has one, and otherwise the key's own tensor.
  const at::Tensor& tensor_preferring_host(const std::string& key) const;
  /// Returns the loader's key whose values `key` holds, or "" if there is none.
  const std::string& data_key(const std::string& key) const { return entry(key).data_key; }

  /// Gives `key` the value of `source`, with all that is known of it.
  void alias(const std::string& key, const std::string& source);
  /// Drops the value's autograd history, and keeps all that is known of it.
  void detach(const std::string& key);
  void erase(const std::string& key) { entries_.erase(key); }
  std::vector<std::string> keys() const;

 private:
  struct Entry {
    Value value;
    std::optional<int64_t> sample_rate;
    std::shared_future<Paddings> paddings;
    bool unpadded = false;
    at::Tensor host_copy;
    std::string data_key;
  };
  const Entry& entry(const std::string& key) const;

  std::map<std::string, Entry> entries_;
};

}  // namespace lockstep
