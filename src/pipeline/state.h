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
  /// Known for audio from a store or a file, and for what injectors pass it on to.
  std::optional<int64_t> sample_rate(const std::string& key) const;

  /// Says how a key's one tensor is padded, or that it is not. Where an injector does not say, the
  /// engine finds out from its inputs: see `PaddingTracer`.
  void set_padding(const std::string& key, Padding padding);
  /// The same for all of a key's tensors. `find` is called once, when they are first asked for.
  void defer_paddings(const std::string& key, std::function<Paddings()> find);
  /// Whether either of those was called since `set`.
  bool knows_padding(const std::string& key) const;
  /// Whether the key may hold padding. Unlike `paddings`, it costs nothing.
  bool has_padding(const std::string& key) const;
  /// Whether any key may.
  bool has_padding() const;
  Paddings paddings(const std::string& key) const;
  /// That of the key's first tensor.
  Padding padding(const std::string& key) const;

  /// Keeps a CPU tensor with the key's values. `data_key` names it in the loader's micro-batch.
  void set_host_copy(const std::string& key, at::Tensor values, std::string data_key = {});
  /// The key's tensor on the CPU if it is there or has a copy there, and otherwise where it is.
  const at::Tensor& nearest(const std::string& key) const;
  /// The loader's key whose values it holds; empty if there is none.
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
