"""Teaches a model to answer briefly, by fine-tuning it on the best of its own answers.

Drawing the answers is most of the work and has no state, so it runs on a spot service. The trainer
holds the state, and runs on-demand. It has no code for evictions: the gateway finishes any rollout
whose replica is taken. The service keeps the first weights, so this is one round of rejection
sampling.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from openai import OpenAI
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUBJECTS = ["lighthouse", "glacier", "violin", "compass", "volcano", "beehive", "canal", "comet"]
STEPS = int(os.environ["STEPS"])
ROLLOUTS = 4
MAX_TOKENS = 48

service = OpenAI(base_url=os.environ["ENDPOINT"] + "v1", api_key=os.environ["ENDPOINT_TOKEN"])


class Rollout(NamedTuple):
    text: str
    tokens: int
    ended: bool


def draw(question):
    # Only a stream is continued from where it was cut off. Other requests start again.
    stream = service.chat.completions.create(
        model="smol",
        messages=question,
        temperature=1,
        max_tokens=MAX_TOKENS,
        stream=True,
        stream_options={"include_usage": True},
    )
    *chunks, last = stream
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    ended = chunks[-1].choices[0].finish_reason == "stop"
    return Rollout(text, last.usage.completion_tokens, ended)


def reward(rollout, subject):
    return (subject in rollout.text.lower()) + rollout.ended - rollout.tokens / MAX_TOKENS


def loss_on(question, rollout):
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    asked = tokenizer.encode(prompt)
    answered = tokenizer.encode(rollout.text + (tokenizer.eos_token if rollout.ended else ""))
    labels = [-100] * len(asked) + answered  # nothing is learned from the prompt
    return model(torch.tensor([asked + answered]), labels=torch.tensor([labels])).loss


tokenizer = AutoTokenizer.from_pretrained(MODEL)
base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM"))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

done = 0
if os.environ.get("RESUME_FROM"):
    state = torch.load(os.environ["RESUME_FROM"])
    set_peft_model_state_dict(model, state["adapter"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]

for step in range(done + 1, STEPS + 1):
    subject = SUBJECTS[step % len(SUBJECTS)]
    question = [{"role": "user", "content": f"In one sentence, what is a {subject}?"}]
    with ThreadPoolExecutor(ROLLOUTS) as threads:
        rollouts = list(threads.map(draw, [question] * ROLLOUTS))
    rewards = [reward(rollout, subject) for rollout in rollouts]
    best = rollouts[rewards.index(max(rewards))]

    loss = loss_on(question, best)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    state = {"adapter": get_peft_model_state_dict(model), "optimizer": optimizer.state_dict()}
    torch.save({**state, "step": step}, Path(os.environ["CHECKPOINT_DIR"], "last.pt"))
    with open(os.environ["SPOT_METRICS_FILE"], "a") as metrics:
        print(json.dumps({"step": step, "loss": loss.item(), "reward": max(rewards)}), file=metrics)
    print(f"step {step}: {best.text!r}, the best of {len(rollouts)}", flush=True)

model.save_pretrained(os.environ["OUTPUT_DIR"])
