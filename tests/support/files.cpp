#include "support/files.h"

#include <cstdlib>

namespace lockstep::testing {

fs::path source_folder() {
  const char* folder = std::getenv("LOCKSTEP_SOURCE_DIR");  // NOLINT(concurrency-mt-unsafe)
  return folder != nullptr ? fs::path(folder) : fs::current_path();
}

fs::path shared_folder() {
  return source_folder().parent_path() / "shared";
}

TemporaryFolder::TemporaryFolder() {
  std::string name = fs::temp_directory_path() / "lockstep-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) fail("cannot make {}: {}", name, system_error_text());
  path_ = fs::canonical(name);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace lockstep::testing
