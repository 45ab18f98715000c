"""LoRA on a pretrained model. To go on from step 20 at another rate, as a new job:

supervisorctl submit job.yaml --name lora-fast --from lora --at checkpoint-20 --env LR=0.004
"""

import json
import os

import sums
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


class UseGivenRate(TrainerCallback):
    """Trainer restores the checkpoint's learning rate, whatever its arguments say."""

    def on_train_begin(self, args, state, control, optimizer, lr_scheduler, **_):
        lr_scheduler.base_lrs = [args.learning_rate for _ in optimizer.param_groups]
        for group, factor in zip(optimizer.param_groups, lr_scheduler.lr_lambdas, strict=True):
            group["initial_lr"] = args.learning_rate
            group["lr"] = args.learning_rate * factor(lr_scheduler.last_epoch)
        print(f"starting at step {state.global_step}")


class Report(TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        with open(os.environ["SPOT_METRICS_FILE"], "a") as file:
            print(json.dumps({"step": state.global_step, **logs}), file=file)

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step % 30 == 0:
            prompt = tokenizer("Captain, 2 barrels and", return_tensors="pt").to(model.device)
            sample = model.generate(**prompt, max_new_tokens=6, do_sample=False)
            print(f"step {state.global_step}: {tokenizer.decode(sample[0])}")


set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(os.environ["MODEL"])
lora = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(os.environ["MODEL"]), lora)

arguments = TrainingArguments(
    output_dir=os.environ["CHECKPOINT_DIR"],
    enable_jit_checkpoint=True,
    save_steps=10,
    logging_steps=5,
    max_steps=int(os.environ["STEPS"]),
    per_device_train_batch_size=4,
    learning_rate=float(os.environ["LR"]),
    lr_scheduler_type="constant",
    disable_tqdm=True,
)
data = sums.examples(tokenizer, 256, seed=0)
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[UseGivenRate(), Report()])
trainer.train(resume_from_checkpoint=os.environ.get("RESUME_FROM") or None)

if trainer.state.global_step == arguments.max_steps:  # train() also returns after SIGTERM
    model.save_pretrained(os.environ["OUTPUT_DIR"])
