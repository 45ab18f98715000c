"""Hugging Face Trainer: a tiny GPT-2 learns to count. Three lines are there for spot machines."""

import json
import os
import time
from pathlib import Path

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


class SpotMetrics(TrainerCallback):
    """Optional: shows the loss in `status`, and its curve on the job's page."""

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and (path := os.environ.get("SPOT_METRICS_FILE")):
            with open(path, "a") as file:
                print(json.dumps({**logs, "step": state.global_step}), file=file)


def collate(starts):
    time.sleep(float(os.environ["STEP_PAUSE_S"]))
    tokens = (torch.tensor(starts)[:, None] + torch.arange(16)) % 64
    return {"input_ids": tokens, "labels": tokens}


set_seed(0)
torch.set_num_threads(1)
sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
# Trainer may answer SIGTERM half-way through a step, when dropout has already drawn from the RNG.
# A resumed run is as good either way, but bit-identical only without dropout.
no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes, **no_dropout))

arguments = TrainingArguments(
    output_dir=os.environ["CHECKPOINT_DIR"],  # 1: save where the agent looks
    enable_jit_checkpoint=True,  # 2: save on SIGTERM too
    save_steps=50,
    logging_steps=10,
    save_total_limit=2,
    max_steps=int(os.environ["STEPS"]),
    learning_rate=3e-3,
    remove_unused_columns=False,
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, data_collator=collate, train_dataset=list(range(256)))
trainer.add_callback(SpotMetrics())
trainer.train(resume_from_checkpoint=os.environ.get("RESUME_FROM") or None)  # 3: resume

if trainer.state.global_step == arguments.max_steps:  # train() also returns after SIGTERM
    torch.save(model.state_dict(), Path(os.environ["OUTPUT_DIR"], "model.pt"))
