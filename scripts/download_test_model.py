"""Puts the model that tests/trainers fine-tunes in Hugging Face's cache: tests have no network."""

from huggingface_hub import snapshot_download

FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer*.json",
    "vocab.json",
    "merges.txt",
]

print(snapshot_download("distilbert/distilgpt2", allow_patterns=FILES))
