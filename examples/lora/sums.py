"""The task: sums, in words that the pretrained model has not seen them in."""

import random


def examples(tokenizer, count, seed):
    draw = random.Random(seed)
    pairs = [(draw.randrange(10), draw.randrange(10)) for _ in range(count)]
    texts = [f"Captain, {a} barrels and {b} barrels make {a + b} barrels." for a, b in pairs]
    return [{"input_ids": ids, "labels": ids} for ids in tokenizer(texts)["input_ids"]]
