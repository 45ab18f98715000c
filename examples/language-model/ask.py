"""Streams one answer. The client reads OPENAI_BASE_URL and OPENAI_API_KEY."""

import sys

from openai import OpenAI

stream = OpenAI().chat.completions.create(
    model="smol",
    messages=[{"role": "user", "content": sys.argv[1]}],
    max_tokens=300,
    stream=True,
    stream_options={"include_usage": True},
)
for chunk in stream:
    if chunk.choices:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    if chunk.usage:
        print(f"\n[{chunk.usage.completion_tokens} tokens]")
