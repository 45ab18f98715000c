name: lora
workdir: .
setup: python -m pip install --quiet torch transformers accelerate peft
run: python train.py
envs:
  MODEL: distilbert/distilgpt2
  LR: 0.001
  STEPS: 40
checkpoint:
  keep: 10  # how far back `--at` can go
