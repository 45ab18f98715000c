# In the foreground, as any user, in a folder of its own.
scratch={{scratch}}
shares_host={{shares_host}}
scratch=${scratch:-${TMPDIR:-/tmp}}
here="$HOSTNAME $(readlink /proc/self/ns/pid 2>/dev/null)"

remove_machine() {
  remove_by_cloud
  echo "spot-supervisor: giving up this machine: $1" >&2
}

make_venv() {
  "$python" -m venv --clear "$dir/venv" && return
  # Debian and Ubuntu ship a part of Python separately, which only root could install.
  "$python" -m venv --clear --without-pip "$dir/venv" &&
    pip=("$python" -m pip --python "$dir/venv/bin/python")
}

# Not `rm -r`, which would go on into a bucket that `setup` has mounted.
erase() {
  find "$1" -xdev -type d ! -perm -700 -exec chmod u+rwx {} \; 2>/dev/null
  find "$1" -xdev -depth -delete 2>/dev/null
}

# SIGKILL leaves a folder behind. Other hosts and containers may share the scratch folder.
erase_the_dead() {
  local other pid place
  for other in "$scratch"/spot-agent.*; do
    [ -O "$other" ] && [ ! -L "$other" ] && [ -f "$other/owner" ] &&
      read -r pid place <"$other/owner" && [ "$place" = "${here% }" ] &&
      ! kill -0 "$pid" 2>/dev/null && erase "$other"
  done
}

clean_up() {
  trap '' TERM
  cd /
  for _ in 1 2 3 4 5; do # the job's last processes may still be dying
    erase "$dir" && break
    sleep 1
  done
}

move_in() {
  dir=$(mktemp -d "$scratch/spot-agent.XXXXXX") && dir=$(cd "$dir" && pwd -P) || return
  trap clean_up EXIT
  echo "$$ $here" >"$dir/owner" && mkdir "$dir/home" "$dir/tmp" || return
  erase_the_dead
  cd "$dir" || return
  export TMPDIR=$dir/tmp
  if [ -n "$shares_host" ] || [ ! -w "${HOME:-}" ]; then
    export HOME=$dir/home
    unset XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME
  fi
}

# In the background, because bash hears no signal while it waits for a command.
prepare_in_time() {
  local preparing='' watchdog='' status
  trap 'kill -KILL -- ${preparing:+-$preparing} ${watchdog:+-$watchdog} 2>/dev/null; exit 0' TERM
  problem="it did not boot in $limit_s seconds"
  set -m
  (prepare || ! echo "$problem" >"$dir/problem") &
  preparing=$!
  (sleep "$limit_s" && kill -KILL -- -$preparing) &
  watchdog=$!
  set +m
  wait $preparing 2>/dev/null
  status=$?
  kill -KILL -- -$watchdog 2>/dev/null
  wait $watchdog 2>/dev/null
  [ ! -f "$dir/problem" ] || problem=$(<"$dir/problem")
  [ ! -x "$dir/venv/bin/python" ] || python=$dir/venv/bin/python
  find_python
  return $status
}

main() {
  dir=/nonexistent
  trap 'exit 0' TERM
  trap 'kill $$' INT HUP
  problem="cannot make a folder in $scratch"
  if ! { move_in && prepare_in_time; }; then
    remove_machine "$problem"
    exit 1
  fi
  export SPOT_JOB_KEY=$job_key
  run_agent
  exit $((crashes == 5))
}

main </dev/null
