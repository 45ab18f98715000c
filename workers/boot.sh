#!/bin/bash
# Starts the spot-supervisor agent. boot_machine.sh or boot_command.sh follows.
set -u
python=${SPOT_PYTHON:-}
limit_s=${SPOT_BOOT_LIMIT_S:-900}
unset SPOT_PYTHON SPOT_BOOT_LIMIT_S
job_key={{job_key}}
boot={{boot}}
bundle_key={{bundle_key}}
bundle_sha256={{bundle_sha256}}
package_index={{package_index}}
remove_command={{remove_command}}
requirements=({{requirements}})
fetch_program={{fetch_program}}

remove_by_cloud() {
  [ -d "$dir/code" ] && (cd "$dir/code" && "$python" -m workers.boot_remove "$dir/boot.json") ||
    bash -c "$remove_command"
}

retry() {
  local pause_s
  for pause_s in 2 5 15; do
    "$@" && return
    sleep $pause_s
  done
  "$@"
}

find_python() {
  for python in ${python:+"$python"} python3 python3.14 python3.13 python3.12 python3.11; do
    "$python" -Sc 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null &&
      python=$(command -v "$python") && return
  done
  return 1
}

fetch() {
  SPOT_JOB_KEY=$job_key "$python" -c "$fetch_program" \
    "$dir" "$bundle_key" "$bundle_sha256" "${requirements[@]}"
}

install_packages() (
  [ -z "$package_index" ] || export PIP_INDEX_URL=$package_index # a command line is public
  "${pip[@]}" install -q --no-cache-dir --disable-pip-version-check --only-binary :all: \
    "${requirements[@]}"
)

prepare() {
  problem="the image needs Python 3.11 or later"
  find_python || return
  problem="cannot fetch the agent from the bucket"
  mkdir -p "$dir/work" && printf '%s\n' "$boot" >"$dir/boot.json" || return
  fetch
  case $? in 0) return ;; 3) ;; *) return 1 ;; esac
  problem="cannot install ${requirements[*]}"
  pip=("$dir/venv/bin/python" -m pip)
  retry make_venv && retry install_packages || return
  python=$dir/venv/bin/python
  problem="cannot fetch the agent from the bucket"
  fetch
}

run_agent() {
  local agent='' stopping='' started status
  crashes=0
  trap 'stopping=yes; kill $agent 2>/dev/null' TERM
  while [ -z "$stopping" ]; do
    started=$SECONDS
    set -m # or the agent, and the job after it, would start with SIGINT ignored
    (cd "$dir/code" && exec "$python" -m workers.agent "$dir/boot.json" "$dir/work") &
    agent=$!
    set +m
    [ -z "$stopping" ] || kill $agent
    wait $agent
    status=$?
    if [ -n "$stopping" ]; then
      while kill -0 $agent 2>/dev/null; do wait $agent; done
      return
    fi
    if [ $status = 0 ]; then
      remove_machine "the agent has finished"
      return
    fi
    crashes=$((SECONDS - started > 600 ? 1 : crashes + 1))
    if [ $crashes = 5 ]; then
      remove_machine "the agent keeps crashing"
      return
    fi
    sleep 1
  done
}
