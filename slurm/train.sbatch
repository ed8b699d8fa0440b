#!/usr/bin/env bash
# Trains until the run is finished, over as many allocations as that takes. See docs/clusters.md.
#
#   sbatch [OPTIONS] slurm/train.sbatch RECIPE RUN [ARGS...]
#   sbatch [OPTIONS] --array=0-N slurm/train.sbatch RECIPE RUNS --sweep FILE [ARGS...]
#
# ARGS go to `lockstep train`. Each line of a sweep is "NAME KEY=VALUE...", and trains RUNS/NAME.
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
  shift 2
  while (($#)); do
    case $1 in
      --sweep=* | --stop-at=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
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

# Slurm runs a copy of this script, but remembers where the original is.
find_binary() {
  local script candidate
  [[ -z ${LOCKSTEP_BINARY:-} ]] || { printf '%s\n' "$LOCKSTEP_BINARY" && return; }
  script=$(ask_slurm %o)
  type -P -- "${script%%/share/lockstep/slurm/train.sbatch*}/bin/lockstep" && return
  for candidate in "${script%%/slurm/train.sbatch*}" "$PWD"; do
    type -P -- "$candidate/build/bin/lockstep" && return
  done
  type -P lockstep
}

# --gpus-per-task hides a node's other GPUs from each task, and NCCL must see them to reach them.
check_gpu_binding() {
  [[ -n ${SLURM_GPUS_PER_TASK:-} || ${SLURM_TRES_PER_TASK:-} == *gpu* ]] || return 0
  [[ ${SLURM_GPU_BIND:-} != *none && ${LOCKSTEP_SRUN_OPTIONS:-} != *--gpu-bind=none* ]] || return 0
  local text="--gpus-per-task hides a node's other GPUs from NCCL; use --gpus-per-node instead"
  (($1 <= SLURM_JOB_NUM_NODES)) || refuse "$text, or add --gpu-bind=none"
  say "warning: with more than one task a node, $text"
}

# Sets `start` to the words that start the program on every rank.
choose_launcher() {
  local launcher=${LOCKSTEP_LAUNCHER:-} options place
  local ranks=${SLURM_NTASKS:-$((SLURM_JOB_NUM_NODES * ${SLURM_NTASKS_PER_NODE:-1}))}
  ((${SLURM_GPUS_ON_NODE:-0} * SLURM_JOB_NUM_NODES <= ranks)) ||
    say "warning: the job has more GPUs than tasks; use --ntasks-per-node=$SLURM_GPUS_ON_NODE"
  check_gpu_binding "$ranks"
  if [[ -z $launcher ]]; then
    [[ $(srun --mpi=list 2>&1) == *pmix* ]] && launcher=srun || launcher=mpirun
  fi
  case $launcher in
    srun)
      read -ra options <<<"${LOCKSTEP_SRUN_OPTIONS:-}"
      # Slurm offers munge, and a PMIx built without it complains on every rank before going on.
      export PMIX_MCA_psec=${PMIX_MCA_psec:-^munge}
      # Ranks agree on their exit code. Killing the slower ones at once would make it 137.
      start=(srun --mpi=pmix --kill-on-bad-exit=0 --wait=30
        ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} "${options[@]}")
      ;;
    mpirun)
      place=$(dirname -- "$(realpath -m -- "$(type -P -- "$binary" || echo "$binary")")")
      launcher=$(type -P -- "$place/lockstep-run" || type -P -- "$place/../../launch/run" ||
        type -P lockstep-run) || refuse "neither launch/run nor lockstep-run is found for $binary"
      # With env in front, launch/run takes none of the wrapper's options for its own.
      start=("$launcher" -n "$ranks" --program ${wrapper[0]:+env})
      ;;
    *) refuse "LOCKSTEP_LAUNCHER must be srun or mpirun, not '$launcher'" ;;
  esac
  start+=("${wrapper[@]}" "$binary")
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
  # USR1 is the signal that either launcher passes on to the ranks.
  trap 'signalled=yes; kill -USR1 "$child" 2>/dev/null' USR1
  # Slurm's TERM reaches mpirun too, and a signal just then would hasten its killing of the ranks.
  trap 'signalled=yes; sleep 1; kill -USR1 "$child" 2>/dev/null' TERM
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

# scontrol would bring even a cancelled job back, and only Slurm can tell scancel from a time limit.
requeue_if_wanted() {
  local state pause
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
  scontrol requeue "$job" || finish "Slurm refused; submit the job again"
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
binary=$(find_binary) ||
  refuse "lockstep is not found; submit an installed script or a built checkout's, or set LOCKSTEP_BINARY"
type -P -- "${wrapper[0]:-$binary}" >/dev/null || refuse "cannot run '${wrapper[0]:-$binary}'"
choose_launcher

# Slurm before 23.02 does not set this, and a job submitted from another inherits that one's.
end=$(ask_slurm %e)
[[ ! $end =~ ^[0-9]+$ ]] || export SLURM_JOB_END_TIME=$end

attempts_file=$run/.tries-$job
first_step=$(newest_step)
say "job $job, attempt $((${SLURM_RESTART_COUNT:-0} + 1)), on $SLURM_JOB_NODELIST: $run"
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
requeue_if_wanted
exit "$code"
