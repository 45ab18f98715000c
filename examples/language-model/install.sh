#!/usr/bin/env bash
# Puts llama.cpp and a small model in the given folder, unless they are there. Needs micromamba.
set -euo pipefail
mkdir -p "$1"
folder=$(cd "$1" && pwd)

if [ ! -e "$folder/llama/bin/llama-server" ]; then
  micromamba create -q -y -p "$folder/llama" -c conda-forge 'llama.cpp=9222=cpu*'
fi

if [ ! -e "$folder/model.gguf" ]; then
  tools=$(mktemp -d)
  trap 'rm -rf "$tools"' EXIT
  python3 -m venv "$tools"
  "$tools/bin/pip" install --quiet gguf huggingface-hub safetensors
  "$tools/bin/python" "$(dirname "$0")/convert.py" "$folder/model.gguf"
fi
