#!/usr/bin/env bash
# Installs the Slurm and the Kubernetes that `make test-clusters` runs.
# Needs root on Debian, and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/.tools

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
  busybox-static containerd containernetworking-plugins iproute2 iptables munge runc \
  slurm-client slurmctld slurmd >/dev/null

if [ ! -e "$tools/kubernetes/bin/kubelet" ]; then
  micromamba create -q -y -p "$tools/kubernetes" -c conda-forge \
    etcd kubernetes-client=1.34 kubernetes-node=1.34 kubernetes-server=1.34 >/dev/null
fi
