#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::supervisor {

/// One thing that a rank, a warden or the launcher has said.
struct Message {
  enum class Kind : uint8_t {
    // Ranks write these as "lockstep-status: WORD VALUE".
    kRun,      ///< `text` is the run's folder.
    kStep,     ///< `number` is the step that the ranks start from, or have saved.
    kBlame,    ///< An audit has convicted the host `text`.
    kSuspect,  ///< A rank on the host `text` died, hung or fell silent.
    kSaving,   ///< A survivor asks for `number` seconds to save.
    kEnded,    ///< The ranks have agreed on the exit code `number`.
    // Wardens write these. `text` is the host.
    kUp,      ///< `number` is the number of ranks.
    kExited,  ///< `number` is the exit code.
    kKilled,  ///< `number` is the signal.
    // These are taken from other lines.
    kError,         ///< A rank has explained a failure to the user.
    kWardenKilled,  ///< mpirun has seen the warden of `rank` on the host `text` die of `number`.
    kPeerDropped,   ///< MPI has lost its connection to a rank on the host `text`.
    kDaemonLost,    ///< mpirun has lost the host `text`, after which it exits with 0.
    kSrunEnded,     ///< The srun under mpirun has ended, after which mpirun exits with 0.
    kNodeFailed,    ///< Slurm has taken the host `text` out of the job.
  };

  Kind kind = Kind::kError;
  std::string text;
  int64_t number = 0;
  int64_t rank = 0;

  bool operator==(const Message&) const = default;
};

/// Splits the launcher's standard error into messages for the supervisor and text for the user.
/// The banners in which mpirun and MPI report that a rank has failed are left out of the text.
class MessageReader {
 public:
  struct Result {
    std::vector<Message> messages;
    std::string text;
  };

  /// The bytes may be cut anywhere.
  Result read(std::string_view received);
  /// Returns what is still held back, once the stream has ended.
  Result finish();
  /// From now on, what the launcher says about the end of the ranks is left out too.
  void expect_complaints() { expects_complaints_ = true; }

 private:
  void read_line(std::string line, Result& result);
  void read_banner(Result& result);

  std::string unfinished_line_;
  std::string banner_;
  bool expects_complaints_ = false;
};

}  // namespace lockstep::supervisor
