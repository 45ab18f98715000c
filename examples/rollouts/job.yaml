name: brevity
workdir: .
setup: python -m pip install --quiet openai peft torch transformers
run: python train.py
envs:
  ENDPOINT:  # of the service in examples/language-model
  STEPS: 20
secrets: [ENDPOINT_TOKEN]
policy:
  market: on-demand
