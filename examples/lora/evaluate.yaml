name: lora-eval
workdir: .
setup: python -m pip install --quiet torch transformers accelerate peft
run: python evaluate.py
file_mounts:
  adapter: job://lora/output  # so it waits for that job to succeed
