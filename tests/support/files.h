#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <string>

#include "core/error.h"
#include "core/files.h"

namespace lockstep::testing {

/// The checkout.
fs::path source_folder();
/// Real data that stands beside the checkout, and may be absent.
fs::path shared_folder();

/// A new empty folder, removed with the object.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

 private:
  fs::path path_;
};

}  // namespace lockstep::testing

#define SKIP_WITHOUT_SHARED_DATA()                                           \
  if (!std::filesystem::exists(lockstep::testing::shared_folder() / "data")) \
  GTEST_SKIP() << "needs the real data in ../shared"

/// The statement throws an `InputError` (exit code 2) whose message holds `text`.
#define EXPECT_INPUT_ERROR(statement, text) \
  EXPECT_THAT([&] { statement; },           \
              ::testing::ThrowsMessage<lockstep::InputError>(::testing::HasSubstr(text)))
