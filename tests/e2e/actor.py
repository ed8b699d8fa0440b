"""A shell script that stands in for the ranks, and speaks their side of the protocol."""

import contextlib
from pathlib import Path

# It is called as `train SCRIPT --run RUN ...`. Line N of SCRIPT is what start N does, and the last
# line is repeated. RUN/starts gets a line "START RANK HOST PROCESS ATTEMPT" from each rank.
ACTOR = r"""#!/bin/bash
run=$(realpath -m "$4") rank=${OMPI_COMM_WORLD_RANK:-$SLURM_PROCID}
size=${OMPI_COMM_WORLD_SIZE:-$SLURM_STEP_NUM_TASKS}
mkdir -p "$run"
printf '%s\n' "$@" > "$run/arguments"
touch "$run/starts"
start=$(awk -v own="$LOCKSTEP_ATTEMPT" '$5 != own && !seen[$5]++ { n++ } END { print n + 0 }' \
  "$run/starts")
echo "$start $rank $(hostname) $$ $LOCKSTEP_ATTEMPT" >> "$run/starts"
# The shell would report each sleep that a signal ends.
exec 3>&2 2>/dev/null
status() { echo "lockstep-status: $*" >&3; }
save() { mkdir -p "$run/checkpoints/step-$(printf %09d "$1")"; status step "$1"; }
# Announces the run at a step, and waits until every rank has.
begin() {
  trap 'on_loss' USR2
  trap 'status ended 75; exit 75' USR1 TERM
  status run "$run"
  status step "$1"
  touch "$run/ready-$start-$rank"
  for ((i = 0; i < size; i++)); do until [[ -e $run/ready-$start-$i ]]; do sleep 0.02; done; done
}
on_loss() { status ended 1; exit 1; }
idle() { while :; do sleep 0.05; done; }
# Kills the rank if the test holds, and otherwise idles.
die_if() { if test "$@"; then kill -KILL $$; fi; idle; }
eval "$(sed -n "$((start + 1)){p;q};\$p" "$2")"
"""


def write_actor(folder, lines):
    """Returns the program, and the arguments that make it follow the lines."""
    (folder / "actor").write_text(ACTOR)
    (folder / "actor").chmod(0o755)
    (folder / "script").write_text("\n".join(lines) + "\n")
    return folder / "actor", ["train", folder / "script", "--run", folder / "run"]


def _started(folder):
    with contextlib.suppress(FileNotFoundError):
        return [line.split() for line in (folder / "run" / "starts").read_text().splitlines()]
    return []


def hosts_by_start(folder):
    """For each start, the sorted hosts of its ranks."""
    starts = {}
    for start, _, host, *_ in _started(folder):
        starts.setdefault(int(start), []).append(host)
    return [sorted(hosts) for _, hosts in sorted(starts.items())]


def is_ready(folder, start, ranks):
    return len(list(folder.glob(f"run/ready-{start}-*"))) == ranks


def living_ranks(folder):
    """The process ids of the ranks that are still there, if they share our process space."""
    living = []
    for *_, process, _ in _started(folder):
        with contextlib.suppress(OSError):
            if str(folder).encode() in Path(f"/proc/{process}/cmdline").read_bytes():
                living.append(int(process))
    return living
