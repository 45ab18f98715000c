#!/bin/bash
# Runs one instance in a Slurm job, and leaves nothing on the node.

# A site can requeue a job in spite of --no-requeue. By then the instance has been replaced.
[ "${SLURM_RESTART_COUNT:-0}" = 0 ] || exit 0

# sbatch looks for no directive below the first command, so these may hold any text.
scratch={{scratch}}
python={{python}}
prelude={{prelude}}
stop_s={{stop_s}}
boot_script={{boot_script}}

fail() {
  timeout 20 scontrol update "JobId=$SLURM_JOB_ID" "Comment=spot-supervisor: ${1:0:300}"
  exit 1
}

delete() {
  # The agent's links to a TMPDIR whose own path is too long for a socket.
  find /tmp -maxdepth 1 -name 'spot-tmpdir-*' -lname "*/${1##*/}/*" -delete
  # Never into a file system that the job has mounted there.
  find "$1" -xdev -type d ! -perm -700 -exec chmod u+rwx {} \;
  rm -rf --one-file-system -- "$1"
} 2>/dev/null

# Those of jobs that were killed outright. A lock may mean nothing to other hosts, hence the name.
delete_abandoned() {
  local other
  for other in "$scratch/spot-$HOSTNAME."??????; do
    if [ -O "$other" ] && [ ! -L "$other" ] && [ -f "$other/lock" ] &&
      flock -n 8 8<>"$other/lock"; then
      delete "$other"
    fi
  done
}

kill_instance() {
  local round pids
  for round in 1 2 3 4 5; do
    pids=$(grep -lszxF "SPOT_SLURM_FOLDER=$folder" /proc/[0-9]*/environ | cut -d/ -f3)
    [ -n "$pids" ] || return
    kill -KILL $pids
  done
} 2>/dev/null

clean() {
  trap '' TERM USR1
  kill -KILL $(jobs -rp)
  kill_instance
  tail -n 200 "$folder/console"
  delete "$folder"
} 2>/dev/null

# When a grace time begins, Slurm sends SIGTERM to every process of the job's steps, and not to the
# batch script. That would kill a trainer's data loaders, so the instance runs here, and the only
# step is one that waits for the signal.
listen() {
  srun --overlap --nodes=1 --ntasks=1 --mpi=none --job-name=notice --input=none sleep infinity
  echo $? >"$folder/step.new" && mv "$folder/step.new" "$folder/step-ended"
}

run_instance() {
  export SPOT_SLURM_FOLDER=$folder SPOT_SLURM_JOB_ID=$SLURM_JOB_ID
  unset HYDRA_BOOTSTRAP I_MPI_HYDRA_BOOTSTRAP # with which mpirun would call srun
  if [ -n "$prelude" ]; then
    run_prelude || { echo "spot-supervisor: providers.slurm.prelude exited with $?" && exit 1; }
  fi
  # Lightning, JAX and others would take these for the whole of a gang, and train alone.
  for name in ${!SLURM_*} ${!SLURMD_*}; do
    [[ $name == SLURM_CONF* ]] || unset "$name"
  done
  SPOT_PYTHON=$python TMPDIR=$folder exec bash "$folder/boot"
}

run_prelude() {
  set -- "$prelude"
  local folder python # so that the site's scripts cannot overwrite ours
  [ ! -r /etc/profile ] || . /etc/profile # it defines `module`
  eval "$1"
}

scratch=${scratch:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}}
mkdir -p -- "$scratch" && folder=$(mktemp -d -- "$scratch/spot-$HOSTNAME.XXXXXX") ||
  fail "cannot make a folder in $scratch on $SLURMD_NODENAME; set providers.slurm.scratch"
trap clean EXIT
trap 'ending=yes; : >>"$folder/ending"' TERM
trap 'exit 0' USR1
exec 9>"$folder/lock.new" && flock -n 9 && mv "$folder/lock.new" "$folder/lock"
delete_abandoned
printf '%s\0' "$SLURM_JOB_ID" "$SLURMD_NODENAME" "$PATH" >"$folder/job" &&
  printf %s "$boot_script" >"$folder/boot" ||
  fail "cannot write in $scratch on $SLURMD_NODENAME; is it full?"
[ -z "${ending:-}" ] || exit 0

SPOT_SLURM_FOLDER=$folder listen &>/dev/null &
set -m # or the job would start with SIGINT ignored
run_instance </dev/null &>"$folder/console" &
instance=$!
set +m
wait $instance
status=$?

if [ -n "${ending:-}" ]; then
  # SIGKILL follows, and the folder must be gone by then.
  kill -TERM $instance 2>/dev/null
  give_up_at=$((SECONDS + stop_s))
  while kill -0 $instance 2>/dev/null && ((SECONDS < give_up_at)); do sleep 0.1; done
elif [ $status != 0 ]; then
  # Other users can read a comment, so only the boot script's own verdict goes there.
  problem=$(tail -n 1 "$folder/console" | sed -En 's/^spot-supervisor: (giving up this machine: )?//p')
  fail "${problem:-the boot script exited with code $status}"
fi
exit 0
