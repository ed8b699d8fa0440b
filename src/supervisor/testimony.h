#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "supervisor/messages.h"

namespace lockstep::supervisor {

/// All that is known of one attempt, from its messages. Hosts go by their own names here.
struct Testimony {
  struct Rank {
    std::string host;
    bool has_ended = false;
  };

  std::string run;                     ///< The folder that was announced last.
  std::optional<int64_t> step;         ///< That run's latest step.
  std::optional<int64_t> agreed;       ///< The exit code that the ranks agreed on for that run.
  int64_t size = 0;                    ///< The number of ranks.
  std::map<int64_t, Rank> ranks;       ///< Those that have started.
  std::set<int64_t> codes;             ///< The ranks' exit codes.
  std::optional<int64_t> first_error;  ///< The first exit code that is neither 0 nor 75.
  std::string death;                   ///< Describes the first loss of a rank or a host.
  bool is_explained = false;           ///< Whether a rank has printed an error.
  bool is_interrupted = false;         ///< Whether USR1 came before a rank could catch it.
  bool is_cut_short = false;           ///< Whether the launcher may end before the ranks have.
  std::set<std::string> blamed;
  std::set<std::string> suspects;
  std::set<std::string> lost;  ///< The hosts whose ranks will report nothing more.

  /// Once the supervisor has signalled the ranks, `is_provoked` keeps their ends from counting as
  /// causes.
  void add(const Message& message, bool is_provoked);
  void note_death(const std::string& host, const std::string& description);
  void note_lost_host(const std::string& host, const std::string& description);

  bool have_all_ended() const;
  /// Lists the hosts that have had ranks, and have reported the end of each.
  std::set<std::string> cleared_hosts() const;
  /// Whether a rank or a host has failed, so that the others will not end by themselves.
  bool has_failed() const;
  /// `launcher_code` counts only where the ranks have left the matter open.
  int exit_code(int launcher_code) const;
  /// Whether a launcher's exit code of 0 speaks for the ranks. mpirun gives it even when it has
  /// been cut off from them.
  bool bears_out_success() const;
};

/// Returns a name such as "SIGKILL".
std::string signal_name(int64_t number);

}  // namespace lockstep::supervisor
