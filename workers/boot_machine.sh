# As root, on a machine of our own. Safe to run at every boot.
# A simulated machine sets SPOT_ROOT, and then nothing outside that folder is touched.
root=${SPOT_ROOT:-}
unset SPOT_ROOT
dir=$root/var/lib/spot-supervisor

remove_machine() {
  echo "spot-supervisor: removing this machine: $1" >&2
  # On some clouds a machine that is merely off still costs, until the controller deletes it.
  remove_by_cloud || "$root/sbin/shutdown" -h now
}

make_venv() {
  "$python" -m venv --clear "$dir/venv" && return
  # Debian and Ubuntu ship this part of Python separately.
  apt-get -q update
  DEBIAN_FRONTEND=noninteractive apt-get -qy -o DPkg::Lock::Timeout=120 install "${python##*/}-venv"
  "$python" -m venv --clear "$dir/venv"
}

# They hold dpkg's lock, and can replace NVIDIA's libraries under a running job.
stop_upgrades() {
  [ -d "$root/etc/apt/apt.conf.d" ] || return 0
  printf '%s\n' 'APT::Periodic::Enable "0";' 'DPkg::Lock::Timeout "600";' \
    >"$root/etc/apt/apt.conf.d/99spot-supervisor"
}

flush() { [ -n "$root" ] || sync; }

install_service() {
  problem="cannot start the agent's service"
  (umask 077 && echo "SPOT_JOB_KEY=$job_key" >"$dir/key") || return
  {
    echo ". $root/etc/profile" # first, so that it cannot overwrite our variables
    declare -p root dir python remove_command
    declare -f remove_by_cloud remove_machine run_agent
    echo PIP_BREAK_SYSTEM_PACKAGES=1 run_agent # for a job that calls the distribution's pip
  } >"$dir/serve.sh" || return
  # Ubuntu restarts services after an upgrade of their libraries, which would end the job.
  if [ -d "$root/etc/needrestart/conf.d" ]; then
    echo '$nrconf{override_rc}{qr(^spot-agent)} = 0;' >"$root/etc/needrestart/conf.d/spot-agent.conf"
  fi
  # `su -` moves a trainer to a scope, which a shutdown must leave until the agent has stopped.
  mkdir -p "${unit%/*}/scope.d" &&
    printf '[Unit]\nBefore=spot-agent.service\n' >"${unit%/*}/scope.d/spot-agent.conf"
  flush # the unit must not outlast a hard reset without the code
  # The last three are how AWS's and Azure's GPU images set up their NVMe and GPUs.
  cat >"$unit" <<END && systemctl enable spot-agent.service && flush
[Unit]
Description=spot-supervisor agent
Wants=network-online.target
After=network-online.target docker.service dlami-nvme.service sku-customizations.service nvme-raid.service
[Service]
User=root
EnvironmentFile=$dir/key
ExecStart=/bin/bash $dir/serve.sh
Restart=on-failure
KillMode=mixed
TimeoutStopSec=120
OOMPolicy=continue
TasksMax=infinity
LimitMEMLOCK=infinity
LimitNOFILE=1048576
StandardOutput=journal+console
[Install]
WantedBy=multi-user.target
END
}

main() {
  unit=$root/etc/systemd/system/spot-agent.service
  if [ -f "$unit" ]; then
    systemctl start --no-block spot-agent.service
    return
  fi
  (
    trap 'kill $! 2>/dev/null; exit' TERM
    sleep "$limit_s" &
    wait $! && remove_machine "it did not boot in $limit_s seconds"
  ) &
  local watchdog=$!
  stop_upgrades
  if ! prepare; then
    remove_machine "$problem"
  elif [ ! -d "$root/run/systemd/system" ]; then
    kill $watchdog
    export SPOT_JOB_KEY=$job_key
    run_agent
    return
  elif ! { install_service && systemctl start --no-block spot-agent.service; }; then
    remove_machine "$problem"
  fi
  kill $watchdog
}

main </dev/null
