#!/bin/bash
# Runs a training script under ddpwatch on every node of the allocation; see docs/recipes/slurm.md.
#
#   sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=64 --time=8:00:00 \
#       launch/slurm/train.sbatch [DDPWATCH AND TORCHRUN OPTIONS] train.py [ARGS]
#
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

set -u

if (($# == 0)) || [[ -z ${SLURM_JOB_ID:-} ]]; then
    echo "usage: sbatch [SBATCH OPTIONS] train.sbatch [OPTIONS] SCRIPT [ARGS]" >&2
    exit 2
fi

# The warning of the time limit is an order to stop: the ranks get it, and have this long to save.
# These are variables since an older torchrun would refuse them as flags.
export PET_SIGNALS_TO_HANDLE=${PET_SIGNALS_TO_HANDLE:-SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2}
export PET_SHUTDOWN_TIMEOUT=${PET_SHUTDOWN_TIMEOUT:-150}
export PET_NPROC_PER_NODE=${PET_NPROC_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
export PET_MAX_RESTARTS=${PET_MAX_RESTARTS:-3}
export DDPWATCH_DIR=${DDPWATCH_DIR:-ddpwatch-runs}/slurm-$SLURM_JOB_ID
# A requeued job keeps its id, and so finds its rescue here.
export DDPWATCH_RESCUE=${DDPWATCH_RESCUE:-$DDPWATCH_DIR/rescue}
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
    export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # srun does not inherit it in every release
fi

# scancel signals this shell too. If it died, SLURM would end the step without waiting.
cancelled=0
trap cancelled=1 TERM

# Counts the rescues that a further run would go on from, and that were further than their start.
progress() {
    grep -rhs --include='events*.jsonl' '"event":"rescue_kept"' "$DDPWATCH_DIR" |
        grep -c '"goes_on":true'
}
progress_before=$(progress)

spares=${SPARES:-0}
if [[ ! $spares =~ ^(0|[1-9][0-9]{0,5})$ ]] || ((spares && SLURM_JOB_NUM_NODES < spares + 2)); then
    echo "SPARES must be a number that leaves two or more of --nodes to train" >&2
    exit 2
fi

keep_going=()
((spares)) && keep_going=(--no-kill)

endings() {
    grep -rhs --include='events*.jsonl' '"event":"job_finished"' "$DDPWATCH_DIR"
}
endings_before=$(endings | wc -l)

# A node that is done must not end one that still writes its checkpoint: hence the two zeros.
srun "${keep_going[@]}" --kill-on-bad-exit=0 --wait=0 ddpwatch torchrun \
    --nnodes=$((SLURM_JOB_NUM_NODES - spares)) \
    --rdzv-backend=c10d \
    --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$(hostname):${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    "$@"
code=$?
# srun gives its tasks' highest code, which may be that of a node that was lost and replaced.
if ((spares && $(endings | wc -l) > endings_before)); then
    code=$(endings | sort | tail -1 | grep -oP '"exit_code":\K\d+')
fi

# Every node exits with 75, so only the events tell which one is at fault.
broken_nodes() {
    grep -rhs --include='events*.jsonl' '"event":"node_excluded"' "$DDPWATCH_DIR" |
        grep -oP '"host":"\K[\w-]+' | sort -u | paste -sd,
}

avoid() {
    local before excluded spare
    before=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%x)
    excluded=${before:+$before,}$1
    spare=$(sinfo --noheader --Node --partition="$SLURM_JOB_PARTITION" --format=%N |
        grep -cvxFf <(scontrol show hostnames "$excluded"))
    # With too few nodes left, the job would wait for ever.
    if ((spare >= SLURM_JOB_NUM_NODES)); then
        scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$excluded" && echo "avoiding $1" >&2
    fi
}

is_running() {
    ((!cancelled)) && [[ $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]]
}

if ((code == 138 && $(progress) > progress_before)) && is_running; then
    echo "the time limit is near: requeueing job $SLURM_JOB_ID" >&2
    echo >>"$DDPWATCH_DIR/time-limits"
    trap '' TERM
    scontrol requeue "$SLURM_JOB_ID"
fi

# Requeues at the time limit are no faults.
faults=$((${SLURM_RESTART_COUNT:-0} - $(cat "$DDPWATCH_DIR/time-limits" 2>/dev/null | wc -l)))
if ((code == 75 && !cancelled && faults < ${MAX_REQUEUES:-3})); then
    echo "a hardware fault: requeueing job $SLURM_JOB_ID" >&2
    broken=$(broken_nodes)
    # Only a waiting job can be changed, and by then SLURM has begun to end this shell.
    trap '' TERM
    if scontrol requeue "$SLURM_JOB_ID" && [[ -n $broken ]]; then
        avoid "$broken"
    fi
fi
exit "$code"
