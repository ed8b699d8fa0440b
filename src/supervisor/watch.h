#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "supervisor/hosts.h"
#include "supervisor/messages.h"
#include "supervisor/probes.h"
#include "supervisor/system.h"
#include "supervisor/testimony.h"

namespace lockstep::supervisor {

/// Runs one attempt to its end. It passes the ranks' errors and the user's signals on. After a
/// failure it gives the survivors the time to save, and then ends whatever is left.
class Watch {
 public:
  struct Result {
    Testimony testimony;
    int code = 0;
    bool was_asked_to_stop = false;
    /// The furthest step of each run that the ranks started from or saved.
    std::map<std::string, int64_t> furthest;
    /// The step from which each run started.
    std::map<std::string, int64_t> first;
  };

  /// Starts the launcher. The references must outlive the object.
  Watch(const Command& launch, const Signals& signals, HostPool& pool, LaunchCommands& commands,
        double host_timeout);

  Result run();

 private:
  void take(const MessageReader::Result& read);
  void obey(int signal);
  void check_silence();
  void judge();
  void dismiss();
  void hasten();

  const Signals& signals_;
  HostPool& pool_;
  double host_timeout_;
  Child launcher_;
  Probes probes_;
  MessageReader reader_;
  Result result_;
  Testimony& testimony_ = result_.testimony;

  // This clock stands still while the job is suspended, or our own output is held up.
  double now_ = 0;
  std::map<std::string, double> last_heard_;  // By host.
  std::set<std::string> probed_;              // The silent hosts that are being asked.
  int interrupts_ = 0;
  std::optional<double> stop_at_;  // When USR1 is to go to the ranks.
  std::optional<double> ending_since_;
  std::optional<double> failed_at_;
  double saving_until_ = 0;
  bool asked_to_save_ = false;
  std::optional<double> dismissed_at_;
  int code_if_dismissed_ = 1;
  int dismissals_ = 0;
};

}  // namespace lockstep::supervisor
