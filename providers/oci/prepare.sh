#!/bin/bash
# Does what Oracle's images leave undone, before the boot script runs. Every step has a time limit,
# since the boot script's own has not started yet. `peers` is the subnet of a gang, or empty.
root=${SPOT_ROOT:-}
peers={{peers}}

try() { [ -x "$root$1" ] && timeout -k 10 "${limit_s:-60}" "$root$1" "${@:2}"; }

has_python() {
  for python in python3 python3.14 python3.13 python3.12 python3.11; do
    "$python" -Sc 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && return
  done
  return 1
}

# Oracle Linux uses only the first 47 GB of its volume.
try /usr/libexec/oci-growfs -y

# Oracle's own agents hold the package manager for a while after the first boot.
limit_s=150
for _ in 1 2 3; do
  has_python && break
  try /usr/bin/dnf -qy install python3.12 python3.12-pip ||
    { try /usr/bin/apt-get -q update && DEBIAN_FRONTEND=noninteractive \
      try /usr/bin/apt-get -qy -o DPkg::Lock::Timeout=120 install python3.11 python3.11-venv; }
done
unset limit_s

# The images' firewalls let nothing in but SSH. firewall-cmd would wait for D-Bus under cloud-init.
if [ -n "$peers" ]; then
  if try /usr/bin/firewall-offline-cmd --zone=trusted --add-source="$peers"; then
    try /usr/bin/systemctl try-reload-or-restart firewalld
  elif try /usr/sbin/iptables -I INPUT -s "$peers" -j ACCEPT; then
    try /usr/sbin/netfilter-persistent save
  fi
fi
exit 0
