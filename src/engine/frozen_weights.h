#pragma once

#include <set>
#include <string>
#include <vector>

#include "engine/networks.h"
#include "run/folder.h"
#include "run/layout.h"

namespace lockstep {

/// The frozen parameters of a Python network that its factory rebuilds, and that checkpoints
/// therefore leave out. Nothing here is collective, and every call waits for the device.
class FrozenWeights {
 public:
  /// `network`, a `PythonNetwork`, must outlive this. The `loaded` keys came from a file instead.
  FrozenWeights(const ManagedNetwork& network, bool trained,
                const std::vector<std::string>& loaded);

  /// Returns the keys that a checkpoint leaves out, raw and averaged. A parameter that the module
  /// has changed in place is not among them, since the factory would not rebuild that.
  std::set<std::string> unchanged() const;
  /// Gives the folder the network's layout, and writes its one copy of them if an export needs one.
  /// Call it after `RunFolder::begin`. Unless `resumes`, it replaces an earlier copy.
  void keep_in(RunFolder& folder, const std::string& name, bool resumes) const;

 private:
  NamedTensors tensors_;
  std::vector<int64_t> first_sums_;
  Layout layout_;
  bool needs_copy_;
};

}  // namespace lockstep
