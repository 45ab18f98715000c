name: smol
workdir: .
setup: ./install.sh "$ENGINE"
cache: [.engine]
run: >
  "$ENGINE/llama/bin/llama-server" --model "$ENGINE/model.gguf" --alias smol
  --port "$SPOT_PORT" --threads "$THREADS" --parallel 4 --ctx-size 4096
envs:
  ENGINE: .engine  # or a folder that install.sh has filled already
  THREADS: 1
service:
  ready: /health
  replicas: 2
  api: openai
