#pragma once

#include <map>
#include <string>
#include <vector>

#include "store/pack/arguments.h"
#include "store/store.h"
#include "support/files.h"

namespace lockstep::testing {

/// A WAV file at 8000 Hz whose sample t is `first + t`, as a 16-bit level.
std::string ramp_wav(int first, int length = 40, int64_t rate = 8000);

/// Packs audio from `source/` into `store/`, in a folder of its own. Paths are relative to it.
class PackTest : public ::testing::Test {
 protected:
  using Texts = std::map<std::string, std::string>;

  void SetUp() override;
  void TearDown() override;

  fs::path path(const std::string& name) const { return folder_ / name; }
  fs::path put(const std::string& name, std::string_view bytes) const;
  void put_clips(const std::vector<std::string>& names);
  /// An empty source or store is the usual one.
  Manifest pack(PackArguments given, const PackGroup& group = {}) const;
  Manifest pack(PackOptions options = {}) const { return pack(PackArguments{std::move(options)}); }

  /// Each item's text in one field, or its label's name, by the item's name.
  Texts column(const std::string& title) const;
  Texts labels() const;
  /// The 16-bit samples of the item of this name.
  std::vector<int16_t> samples(const std::string& name) const;

 private:
  TemporaryFolder folder_;
  int clips_ = 0;
};

}  // namespace lockstep::testing
