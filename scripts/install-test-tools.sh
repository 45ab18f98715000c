#!/usr/bin/env bash
# Installs the programs that `make test-system` and `make test-trainers` run.
# Needs root on Debian, npm and micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/.tools
mkdir -p "$tools/bin"

apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
  busybox-static chromium curl docker-registry fonts-dejavu-core git gromacs iproute2 iptables \
  openssh-client podman prometheus prometheus-alertmanager redis-server rsync runc systemd >/dev/null

# Links a program into .tools/bin, first installing the conda-forge package that holds it.
from_conda() {
  local program=$1 package=$2 pattern=$3
  [ -e "$tools/bin/$program" ] && return
  micromamba create -q -y -p "$tools/$program" -c conda-forge "$package" >/dev/null
  ln -sf "$(find "$tools/$program" -path "*/$pattern" -type f | head -n 1)" "$tools/bin/$program"
}
from_conda docker-compose docker-compose bin/docker-compose
from_conda minio minio-server bin/minio
from_conda tofu opentofu bin/tofu
from_conda terraform-provider-google terraform-provider-google=7.33 'terraform-provider-google_v*'
from_conda terraform-provider-azurerm terraform-provider-azurerm=4.74 'terraform-provider-azurerm_v*'
from_conda terraform-provider-oci terraform-provider-oci=8.3 'terraform-provider-oci_v*'

if [ ! -e "$tools/bin/azurite-blob" ]; then
  npm install --silent --prefix "$tools/azurite" azurite@3.35.0
  ln -sf "$tools/azurite/node_modules/.bin/azurite-blob" "$tools/bin/azurite-blob"
fi
