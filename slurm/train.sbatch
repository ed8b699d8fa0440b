#!/usr/bin/env bash
# Trains until the run is finished, over as many allocations as that takes. See docs/clusters.md.
#
#   sbatch [OPTIONS] slurm/train.sbatch RECIPE RUN [ARGS...]
#   sbatch [OPTIONS] --array=0-N slurm/train.sbatch RECIPE RUNS --sweep FILE [ARGS...]
#
# ARGS go to `lockstep train`, but --restarts, --spares, --min-ranks and --host-timeout go to the
# supervisor, lockstep-run. Each line of a sweep is "NAME KEY=VALUE...", and trains RUNS/NAME.
#
# LOCKSTEP_SITE names a file to source first (modules, variables), LOCKSTEP_WRAPPER a command to
# put before the program (a container), and LOCKSTEP_BINARY the program, if it is not found.
# LOCKSTEP_LAUNCHER is srun or mpirun, and LOCKSTEP_SRUN_OPTIONS gives srun further options.
# LOCKSTEP_MAX_TRIES is the number of attempts in a row that may end with no new checkpoint.
#
#SBATCH --job-name=lockstep
#SBATCH --time=04:00:00
#SBATCH --output=train-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --no-kill

say() {
  local text=$*
  printf 'train.sbatch: %s\n' "${text//[[:cntrl:]]/?}" >&2
}

refuse() {
  local text=$*
  printf 'error: %s\n' "${text//[[:cntrl:]]/?}" >&2
  exit 2
}

# Prints squeue's fields for this job, with times in seconds.
ask_slurm() (
  unset "${!SQUEUE_@}" # A user's filters could hide the job.
  SLURM_TIME_FORMAT=%s squeue --noheader --states=all --jobs="$job" --format="$1"
)

read_arguments() {
  (($# >= 2)) && [[ $1 != -* && -n $2 && $2 != -* ]] ||
    refuse "usage: sbatch [OPTIONS] train.sbatch RECIPE RUN [--sweep FILE] [ARGS...]"
  recipe=$1 run=$2 sweep='' stop_at='' arguments=()
  declare -gA supervision=([--spares]=0 [--host-timeout]=20)
  shift 2
  while (($#)); do
    case $1 in
      --sweep=* | --stop-at=* | --restarts=* | --spares=* | --min-ranks=* | --host-timeout=*)
        set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue
        ;;
      --restarts | --spares | --min-ranks | --host-timeout)
        [[ ${2:-} =~ ^(0|[1-9][0-9]{0,8})$ ]] || refuse "$1 needs a whole number, not '${2:-}'"
        supervision[$1]=$2 && shift
        ;;
      --sweep) [[ -n ${2:-} ]] || refuse "--sweep needs a file" && sweep=$2 && shift ;;
      --stop-at) stop_at=${2:-} ;&
      *) arguments+=("$1") ;;
    esac
    shift
  done
}

# Takes this task's line. Every task checks all lines, so that a mistake shows in the first.
read_sweep() {
  local line words word names=/ number=0 count=0 folder=$run
  [[ -n ${SLURM_ARRAY_TASK_ID:-} ]] || refuse "--sweep needs a job array, such as --array=0-3"
  [[ -f $sweep && -r $sweep ]] || refuse "cannot read the sweep $sweep"
  while IFS=$' \t\r' read -r line || [[ -n $line ]]; do
    ((++number))
    [[ -n $line && $line != \#* ]] || continue
    # xargs honours quotes as a shell does, but expands nothing.
    xargs true <<<"$line" 2>/dev/null || refuse "$sweep:$number: a quote is not closed"
    mapfile -d '' words < <(xargs printf '%s\0' <<<"$line")
    [[ ${words[0]} =~ ^[^./=][^/=]*$ ]] ||
      refuse "$sweep:$number: a line starts with a name for its run folder, not '${words[0]}'"
    [[ $names != */"${words[0]}"/* ]] || refuse "$sweep:$number: '${words[0]}' is named twice"
    names+=${words[0]}/
    for word in "${words[@]:1}"; do
      [[ $word == ?*=* ]] ||
        refuse "$sweep:$number: '$word' is not KEY=VALUE; quote a value that holds spaces"
      ((count != SLURM_ARRAY_TASK_ID)) || arguments+=(--set "$word")
    done
    ((count++ != SLURM_ARRAY_TASK_ID)) || run=$folder/${words[0]}
  done <"$sweep"
  ((SLURM_ARRAY_TASK_ID < count)) ||
    refuse "$sweep has $count runs, numbered from 0, so there is none for task $SLURM_ARRAY_TASK_ID"
}

# find_program NAME. Slurm runs a copy of this script, but remembers where the original is.
find_program() {
  local script candidate
  script=$(ask_slurm %o)
  type -P -- "${script%%/share/lockstep/slurm/train.sbatch*}/bin/$1" && return
  for candidate in "${script%%/slurm/train.sbatch*}" "$PWD"; do
    type -P -- "$candidate/build/bin/$1" && return
  done
  type -P "$1"
}

# Sets `supervisor`. One that is only in the container is copied out, to where every node sees it.
find_supervisor() {
  local place
  place=$(dirname -- "$(realpath -m -- "$(type -P -- "$binary" || echo "$binary")")")
  supervisor=$(type -P -- "$place/lockstep-run" || find_program lockstep-run) && return
  ((${#wrapper[@]})) || refuse "lockstep-run is not found beside $binary, nor on the PATH"
  supervisor=$(realpath -m -- "$run/.supervisor-$job") copied=$supervisor
  mkdir -p -- "$run" && rm -f -- "$copied" &&
    "${wrapper[@]}" "${binary%"${binary##*/}"}lockstep-run" --copy-self >"$copied" &&
    chmod +x -- "$copied" && "$copied" --help >/dev/null && return
  refuse "lockstep-run is not on this host, and cannot be copied from the wrapper and run in $run"
}

# --gpus-per-task hides a node's other GPUs from each task, and NCCL must see them to reach them.
check_gpu_binding() {
  [[ -n ${SLURM_GPUS_PER_TASK:-} || ${SLURM_TRES_PER_TASK:-} == *gpu* ]] || return 0
  [[ ${SLURM_GPU_BIND:-} != *none && ${LOCKSTEP_SRUN_OPTIONS:-} != *--gpu-bind=none* ]] || return 0
  local text="--gpus-per-task hides a node's other GPUs from NCCL; use --gpus-per-node instead"
  (($1 <= SLURM_JOB_NUM_NODES)) || refuse "$text, or add --gpu-bind=none"
  say "warning: with more than one task a node, $text"
}

# A job that is requeued on fewer nodes still has the SLURM_NTASKS of its submission.
measure_job() {
  nodes_at_start=$SLURM_JOB_NUM_NODES nodes_asked=$SLURM_JOB_NUM_NODES
  tasks_per_node=${SLURM_NTASKS_PER_NODE:-} cores=${SLURM_CPUS_PER_TASK:-1}
  [[ -n $tasks_per_node ]] && ((${SLURM_NTASKS:-0} > nodes_at_start * tasks_per_node)) || return 0
  nodes_asked=$(((SLURM_NTASKS + tasks_per_node - 1) / tasks_per_node))
  export SLURM_NTASKS=$((nodes_at_start * tasks_per_node))
  export SLURM_NPROCS=$SLURM_NTASKS
}

# Sets `start` to the words that start the program on every rank, and restart it after a failure.
choose_launcher() {
  local launcher=${LOCKSTEP_LAUNCHER:-} option nodes=$SLURM_JOB_NUM_NODES
  local ranks=${SLURM_NTASKS:-$((nodes * ${SLURM_NTASKS_PER_NODE:-1}))}
  ((${SLURM_GPUS_ON_NODE:-0} * nodes <= ranks)) ||
    say "warning: the job has more GPUs than tasks; use --ntasks-per-node=$SLURM_GPUS_ON_NODE"
  check_gpu_binding "$ranks"
  if [[ -z $launcher ]]; then
    [[ $(srun --mpi=list 2>&1) == *pmix* ]] && launcher=srun || launcher=mpirun
  fi
  [[ $launcher == srun || $launcher == mpirun ]] ||
    refuse "LOCKSTEP_LAUNCHER must be srun or mpirun, not '$launcher'"
  ((supervision[--spares] < nodes)) ||
    refuse "--spares ${supervision[--spares]} leaves none of the job's $nodes node(s) to train on"
  ranks=$((ranks * (nodes - supervision[--spares]) / nodes))
  : "${supervision[--min-ranks]:=$(((ranks + 1) / 2))}"
  [[ -z ${LOCKSTEP_MAX_TRIES:-} ]] || : "${supervision[--restarts]:=$((max_attempts - 1))}"

  find_supervisor
  start=("$supervisor" --launcher "$launcher" -n "$ranks" --outcome "$outcome")
  for option in "${!supervision[@]}"; do start+=("$option" "${supervision[$option]}"); done
  # With env in front, the supervisor takes none of the wrapper's options for its own.
  start+=(--program ${wrapper[0]:+env} "${wrapper[@]}" "$binary")
}

newest_step() {
  local folder step=0
  for folder in "$run"/checkpoints/step-*; do
    [[ $folder =~ step-([0-9]+)$ ]] && step=$((10#${BASH_REMATCH[1]}))
  done
  echo "$step"
}

# The ranks run in the background, since bash holds back its traps during a foreground command.
train() {
  local child code signalled
  "${start[@]}" train "$recipe" --run "$run" "${arguments[@]}" </dev/null &
  child=$!
  trap 'signalled=yes; kill -USR1 "$child" 2>/dev/null' USR1
  trap 'signalled=yes; kill -TERM "$child" 2>/dev/null' TERM
  while
    signalled=''
    wait "$child"
    code=$?
    [[ -n $signalled ]] && ((code > 128))
  do :; done
  trap : USR1 TERM
  return "$code"
}

# finish WHY: ends the job for good, with the run's exit code.
finish() {
  rm -f -- "$attempts_file"
  say "exit code $code at checkpoint $step; not requeued: $1"
  exit "$code"
}

# The file holds the furthest step that this job has saved, and the attempts that have ended since.
count_attempt() {
  local furthest=$first_step attempts=0
  [[ ! -s $attempts_file ]] || read -r furthest attempts <"$attempts_file"
  if ((step > furthest)); then furthest=$step attempts=0; else ((++attempts)); fi
  ((attempts < max_attempts)) ||
    finish "$attempts attempts in a row made no new checkpoint (LOCKSTEP_MAX_TRIES)"
  if ! { mkdir -p -- "$run" && echo "$furthest $attempts" >"$attempts_file"; }; then
    finish "the attempts cannot be counted in $run"
  fi
}

# resize NODES_TO_AVOID: asks for as many nodes as at first, but for no more than the partition has
# in working order, since the job would wait for ever. It never asks for less than half.
resize() {
  local nodes size=()
  # A job that asked for a number of tasks would crowd them onto too few GPUs.
  [[ -n $tasks_per_node || -z ${SLURM_GPUS_ON_NODE:-} ]] || return 0
  nodes=$(sinfo --noheader --Node --partition="$SLURM_JOB_PARTITION" --format='%N %t') || return
  nodes=$(awk '$2 !~ /down|drain|drng|fail|\*/ { print $1 }' <<<"$nodes" | sort -u |
    grep -cvxFf <(scontrol show hostnames "$1"))
  ((nodes < nodes_asked)) || nodes=$nodes_asked
  ((2 * nodes >= nodes_asked)) || nodes=$(((nodes_asked + 1) / 2))
  ((nodes != nodes_at_start)) || return 0
  [[ -z $tasks_per_node ]] ||
    size=(NumTasks=$((nodes * tasks_per_node)) NumCPUs=$((nodes * tasks_per_node * cores)))
  scontrol update JobId="$job" NumNodes="$nodes-$nodes" "${size[@]}" &&
    say "the job now asks for $nodes node(s)"
}

# requeue LOST_NODES FAULTY_NODES: each is a list with commas, and may be empty.
requeue() {
  local excluded
  trap '' TERM # Slurm sends it as soon as the job is requeued.
  excluded=$(ask_slurm %x)
  scontrol requeue "$job" || return
  if [[ -n $1$2 ]] || ((nodes_at_start < nodes_asked)); then resize "$1,$2,$excluded"; fi
  [[ -z $2 ]] || scontrol update JobId="$job" ExcNodeList="${excluded:+$excluded,}$2" || {
    say "Slurm will not keep the job off $2, so it is cancelled; submit it with --exclude=$2"
    scancel "$job"
  }
}

# Runs on each node but the first, and requeues the job when the script's heartbeat has ceased.
# With --no-kill, Slurm would keep the job until its time is up, with no script to start any ranks.
# shellcheck disable=SC2329  # start_standby passes it on as text.
stand_by() {
  local silent=0 state
  trap '' USR1 USR2
  while :; do
    if read -r -t 1; then silent=0; elif (($? <= 128)); then sleep 1; fi
    ((++silent > patience + SLURM_PROCID)) || continue
    if ! state=$(ask_slurm %T); then
      silent=-120 # It is this node that is cut off, and the heartbeat may be slow to return.
    elif [[ $state == RUNNING ]]; then
      break
    else
      silent=0
    fi
  done
  exec 2>>"$log"
  say "the job's first node, $first_node, does not answer; requeuing job $job"
  scancel --signal=USR2 "$job" # The ranks that are left save what they hold.
  requeue "$first_node" '' && return
  say "Slurm refused; submit the job again"
  scancel "$job"
}

# shellcheck disable=SC2034  # stand_by reads these.
start_standby() {
  local others=$((nodes_at_start - 1)) first_node=$SLURMD_NODENAME began=$SECONDS log
  local patience=$((2 * supervision[--host-timeout]))
  ((others > 0)) || return 0
  log=$(realpath "/proc/$$/fd/2")
  (
    trap '' USR1
    while kill -0 $$ && echo; do sleep 0.5; done 2>/dev/null |
      srun --job-name=standby --overlap --no-kill --kill-on-bad-exit=0 --wait=0 --mpi=none \
        --nodes="$others" --ntasks="$others" --ntasks-per-node=1 --exclude="$first_node" bash -c \
        "$(declare -p job log first_node patience nodes_at_start nodes_asked tasks_per_node cores
        declare -f say ask_slurm resize requeue stand_by); stand_by" &>/dev/null
    ((SECONDS - began > 10)) || ! kill -0 $$ 2>/dev/null || [[ $(ask_slurm %T) != RUNNING ]] ||
      say "warning: the standby step has failed, so nothing requeues the job if $first_node fails"
  ) &
}

# scontrol would bring even a cancelled job back, and only Slurm can tell scancel from a time limit.
requeue_if_wanted() {
  local state pause lost faulty
  for pause in 1 2 4 8 16 32 0; do
    state=$(ask_slurm '%T %r') && break
    sleep "$pause"
  done
  case $state in
    RUNNING* | *TimeLimit) ;;
    '') finish "Slurm does not answer; submit the job again" ;;
    *) finish "the job was cancelled, or Slurm itself is requeuing it" ;;
  esac
  count_attempt
  say "exit code $code at checkpoint $step; requeuing job $job"
  lost=$(sed -n 's/^lost //p' "$outcome" | paste -sd,)
  faulty=$(sed -n 's/^faulty //p' "$outcome" | paste -sd,)
  requeue "$lost" "$faulty" || finish "Slurm refused; submit the job again"
}

[[ -n ${SLURM_JOB_ID:-} ]] || refuse "submit this script with sbatch"
if [[ -n ${LOCKSTEP_SITE:-} ]]; then
  [[ -r $LOCKSTEP_SITE ]] || refuse "LOCKSTEP_SITE names $LOCKSTEP_SITE, which cannot be read"
  # shellcheck source=/dev/null
  source "$LOCKSTEP_SITE" || refuse "the last command of $LOCKSTEP_SITE failed"
  set +euo pipefail # Whatever the site's file chose.
fi

# The id of an array's last task also names the whole array.
job=$SLURM_JOB_ID
[[ -z ${SLURM_ARRAY_JOB_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID

read_arguments "$@"
if [[ -n $sweep ]]; then
  read_sweep
elif [[ -n ${SLURM_ARRAY_JOB_ID:-} ]]; then
  refuse "the tasks of an array would share $run; give each its own with --sweep FILE"
fi
max_attempts=${LOCKSTEP_MAX_TRIES:-3}
[[ $max_attempts =~ ^[1-9][0-9]*$ ]] ||
  refuse "LOCKSTEP_MAX_TRIES must be a positive number, not '$max_attempts'"
read -ra wrapper <<<"${LOCKSTEP_WRAPPER:-}"
binary=${LOCKSTEP_BINARY:-$(find_program lockstep)}
[[ -n $binary ]] ||
  refuse "lockstep is not found; submit an installed script or a built checkout's, or set LOCKSTEP_BINARY"
type -P -- "${wrapper[0]:-$binary}" >/dev/null || refuse "cannot run '${wrapper[0]:-$binary}'"
measure_job
outcome=$(mktemp) copied='' || exit
trap 'rm -f -- "$outcome" "$copied"' EXIT
choose_launcher

# Slurm before 23.02 does not set this, and a job submitted from another inherits that one's.
end=$(ask_slurm %e)
[[ ! $end =~ ^[0-9]+$ ]] || export SLURM_JOB_END_TIME=$end

attempts_file=$run/.tries-$job
first_step=$(newest_step)
say "job $job, attempt $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST: $run"
start_standby
train
code=$?
step=$(newest_step)

case $code in
  0) finish "the run is finished" ;;
  2) finish "the command, recipe or input is wrong" ;;
  3) finish "the run diverged" ;;
esac
[[ ! -e $run/STOP ]] || finish "$run/STOP exists"
[[ ! $stop_at =~ ^[0-9]+$ ]] || ((step < 10#$stop_at)) || finish "--stop-at is reached"
! grep -qx gave-up "$outcome" || finish "restarts in place made no progress"
requeue_if_wanted
exit "$code"
