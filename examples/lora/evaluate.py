"""Scores the adapter that `file_mounts` has put in ./adapter, against the model without it."""

import json
import os
from pathlib import Path

import sums
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, default_data_collator

model = AutoPeftModelForCausalLM.from_pretrained("adapter").eval()
tokenizer = AutoTokenizer.from_pretrained(model.active_peft_config.base_model_name_or_path)
batch = default_data_collator(sums.examples(tokenizer, 16, seed=1))

with torch.no_grad():
    scores = {"loss": model(**batch).loss.item()}
    with model.disable_adapter():
        scores["pretrained_loss"] = model(**batch).loss.item()

Path(os.environ["OUTPUT_DIR"], "scores.json").write_text(json.dumps(scores))
with open(os.environ["SPOT_METRICS_FILE"], "a") as file:
    print(json.dumps(scores), file=file)
