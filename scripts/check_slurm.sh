#!/usr/bin/env bash
# Start a SLURM of one node on the loopback address, and check both routes and their failures on it.
# usage: check_slurm.sh [BIDS_DIR...]
# shellcheck source=scripts/_common.sh
source "$(dirname "$0")/_common.sh"
from_apt slurmctld slurmd slurm-client munge
SLURM=$WORK/slurm
export SLURM_CONF=$SLURM/slurm.conf
CLEAN+=("SLURM_CONF=$SLURM_CONF")

start_slurm() {
    local host
    host=$(hostname -s)
    getent hosts "$host" | grep -q '^127\.' || fail "the name $host is not of a loopback address"
    rm -rf "$SLURM" && mkdir -p "$SLURM"/{state,spool}
    printf '%s\n' >"$SLURM_CONF" \
        ClusterName=check "SlurmctldHost=$host(127.0.0.1)" CommunicationParameters=NoCtldInAddrAny,NoInAddrAny \
        SlurmUser=root AuthType=auth/munge "AuthInfo=socket=$SLURM/munge.sock" MailProg=/bin/true MpiDefault=none \
        "StateSaveLocation=$SLURM/state" "SlurmdSpoolDir=$SLURM/spool" \
        "SlurmctldPidFile=$SLURM/slurmctld.pid" "SlurmctldLogFile=$SLURM/slurmctld.log" \
        "SlurmdPidFile=$SLURM/slurmd.pid" "SlurmdLogFile=$SLURM/slurmd.log" \
        ProctrackType=proctrack/linuxproc TaskPlugin=task/none SlurmdParameters=config_overrides \
        SelectType=select/cons_tres SelectTypeParameters=CR_CPU ReturnToService=2 MinJobAge=3600 \
        SchedulerParameters=batch_sched_delay=0,sched_interval=1 \
        "NodeName=$host NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000" \
        "PartitionName=check Nodes=ALL Default=YES State=UP"
    trap 'scancel --partition=check; cat "$SLURM"/*.pid | xargs kill' EXIT
    mungekey -c -k "$SLURM/munge.key"
    munged --key-file="$SLURM/munge.key" --socket="$SLURM/munge.sock" --pid-file="$SLURM/munged.pid" \
        --log-file="$SLURM/munged.log" --seed-file="$SLURM/munged.seed"
    slurmctld && slurmd
    wait_for node_is_idle
}

node_is_idle() { [ "$(sinfo -ho %t 2>/dev/null)" = idle ]; }
queue_is_empty() { [ -z "$(squeue -h)" ]; }
queue_has_job() { ! queue_is_empty; }
wait_for() {
    for _ in $(seq 1800); do if "$1"; then return; else sleep 1; fi; done
    fail "waited in vain for $1"
}

# by_plugin STUDY FOLDER PLUGIN SBATCH_ARGS [OPTION...]: replaces its shell, so that it can be signalled.
by_plugin() {
    echo "{plugin: $3, plugin_args: {sbatch_args: '$4'}}" >"$SLURM/plugin.yml"
    exec "${CLEAN[@]}" "$NATIVE" "$1" "$2" group --use-plugin "$SLURM/plugin.yml" --nprocs 2 "${@:5}"
}

# by_array STUDY FOLDER PEOPLE_A_JOB: print the state that the group job ends in.
by_array() {
    local job
    job=$("${CLEAN[@]}" "CONNHARM=$NATIVE" "PEOPLE_A_JOB=$3" GROUP_OPTIONS=--cpus-per-task=2 \
        "$REPO/scripts/submit_array.sh" "$1" "$2")
    wait_for queue_is_empty
    squeue -h --states=all --jobs="$job" --format=%T
}

# expect STATUS WORDS: what the command last started in the background ends with, leaving no job behind.
expect() {
    local status=0
    wait $! || status=$?
    if [ $status != "$1" ] || ! grep -q "$2" "$WORK/logs/fault.log"; then
        fail "status $status, where $1 and '$2' were due: see $WORK/logs/fault.log"
    fi
    [ -z "$(squeue -h --states=pending,running)" ] || fail "jobs were left behind"
    pass "status $1: $2"
}

devices() { python3 -c 'import json, sys; print(json.load(sys.stdin)["devices"])' <"$1/group/run.json"; }

check_routes() {
    local folder people
    folder=$(output plugin "$1") && rm -rf "$folder"
    (by_plugin "$1" "$folder" SLURM --time=30) >"$WORK/logs/plugin.log" 2>&1 || fail "see $WORK/logs/plugin.log"
    same_numbers plugin "$1"
    logged compare diff <(devices "$(output native "$1")") <(devices "$folder")

    folder=$(output array "$1") && rm -rf "$folder"
    people=$(wc -l <"$1/participants.tsv")
    [ "$(by_array "$1" "$folder" $((people / 3 + 1)))" = COMPLETED ] || fail "see $folder/logs"
    [ "$(grep -l Finished "$folder"/logs/people-*.out | wc -l)" = 3 ] || fail "see $folder/logs"
    same_numbers array "$1"
}

# Each failure is caused in a folder with a finished run, whose results must not be taken for the new run's.
check_faults() {
    local folder log=$WORK/logs/fault.log
    folder=$(output plugin "$1")
    by_plugin "$1" "$folder" SLURM --partition=absent >"$log" 2>&1 &
    expect 2 "invalid partition"

    by_plugin "$1" "$folder" SLURM --hold >"$log" 2>&1 &
    wait_for queue_has_job && scancel "$(squeue -ho %i | head -n 1)"
    expect 3 "gave no result"

    by_plugin "$1" "$folder" SLURM --hold >"$log" 2>&1 &
    wait_for queue_has_job && sleep 2 && kill $!
    expect 3 Interrupted

    by_plugin "$1" "$folder" SLURMGraph --partition=absent >"$log" 2>&1 &
    expect 3 "whether they succeed is not known"

    # The login node accepts the option, and the first job that finds no GPU refuses it.
    by_plugin "$1" "$folder" SLURM --export=ALL,CUDA_VISIBLE_DEVICES=-1 --device cuda --sc-harmonizer fae >"$log" 2>&1 &
    expect 2 "CUDA was asked for"

    logged demo "${CLEAN[@]}" "$NATIVE" demo "$SLURM/damaged" --dry-run
    find "$SLURM/damaged/study/derivatives" -name '*.tsv' -exec truncate --size 9 {} +
    by_plugin "$SLURM/damaged/study" "$SLURM/damaged/by plugin" SLURM --time=30 >"$log" 2>&1 &
    expect 2 "No connectome could be read"
    [ "$(by_array "$SLURM/damaged/study" "$SLURM/damaged/by array" 100)" = FAILED ] || fail "a failure was hidden"
    pass "SLURM shows the group job of a damaged study as FAILED"
}

choose_studies "$@"
cd "$WORK"
start_slurm
for study in "${STUDIES[@]}"; do check_routes "$study"; done
check_faults "${STUDIES[0]}"
