#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "supervisor/system.h"

/// The parts of lockstep-run that the launcher starts on the job's hosts.
namespace lockstep::supervisor {

/// Starts the lines that wardens write to standard error. lockstep's own messages escape its first
/// character, so no file name can forge one.
inline constexpr std::string_view kWardenMark = "\x1elockstep-warden: ";
inline constexpr std::string_view kWardenFlag = "--warden";
inline constexpr std::string_view kProbeFlag = "--probe";

/// Whether all ranks exit with this code by themselves. No such end is followed by a restart.
bool is_orderly(int64_t code);

/// Runs one rank as a child, given the words "ATTEMPT BEAT_SECONDS PROGRAM ARGS...".
///
/// A launcher kills all ranks as soon as one fails. The warden hides the failure from it by living
/// on, so that the others can save. It tells the supervisor instead, in these lines:
///
///     up RANK RANKS HOST       at the start, and every BEAT_SECONDS unless that is 0
///     exited RANK CODE HOST
///     killed RANK SIGNAL HOST
///
/// The supervisor answers through the launcher with USR2, which reaches the rank too. The first
/// asks the survivors to save. On the second the warden kills what is left of its rank, and exits.
/// It does the same when the launcher dies.
int run_warden(const Words& words);

/// Kills the ranks that one supervisor has left on this host, and prints the host's name once none
/// is left.
int run_probe(const std::string& supervisor);

}  // namespace lockstep::supervisor
