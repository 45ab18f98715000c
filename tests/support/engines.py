"""Streams as llama.cpp, vLLM and SGLang write them, from a model that has one thing to say.

tests/engine compares the first with the real server. The other two follow their engines' source.
"""

import json
from dataclasses import dataclass, field

ENGINES = ("llama.cpp", "vllm", "sglang")
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
PROMPT, PROMPT_TOKENS = "Tell me:", 11
# What one chunk carries, and in how many tokens.
STORY = (("The", 1), (" sea 🌊", 3), ("\n", 1), ("\n", 1), ('"data: ', 2), ("ends.", 1))
STORY_TEXT = "".join(text for text, _ in STORY)
STORY_TOKENS = sum(tokens for _, tokens in STORY) + 1  # with the one that ends it


def request(path, **settings):
    asked = {"messages": [{"role": "user", "content": PROMPT}]}
    return {"stream": True, **(asked if path == CHAT else {"prompt": PROMPT}), **settings}


def event(fields):
    return f"data: {json.dumps(fields, ensure_ascii=False, separators=(',', ':'))}\n\n".encode()


def _begun(path, asked):
    if path == TEXT:
        return asked["prompt"].removeprefix(PROMPT)
    last = asked["messages"][-1]
    if last["role"] != "assistant":
        return ""
    assert (asked["continue_final_message"], asked["add_generation_prompt"]) == (True, False)
    return last["content"]


def _generate(story, begun, limit):
    """The prompt's count, each piece with the count so far, the finish and the last count."""
    story, prompt_tokens = list(story), PROMPT_TOKENS
    while begun:
        piece, tokens = story.pop(0)
        if isinstance(piece, str):
            assert begun.startswith(piece), f"the model never said {begun!r}"
            begun = begun.removeprefix(piece)
        prompt_tokens += tokens
    pieces, count = [], 0
    for piece, tokens in story:
        count += tokens
        if count <= limit:
            pieces.append((piece, count))
    return prompt_tokens, pieces, "stop" if count < limit else "length", min(count + 1, limit)


def answer(engine, path, body, story=STORY, replica=0):
    """The whole response. A piece of `story` is text, or the fields of a delta."""
    asked = json.loads(body)
    llama, chat = engine == "llama.cpp", path == CHAT
    options = asked.get("stream_options") or {}
    limit = asked.get("max_completion_tokens", asked.get("max_tokens"))
    if limit is None:
        limit = 10**9 if llama or chat else 16
    assert limit > 0
    prompt_tokens, pieces, finish, total = _generate(story, _begun(path, asked), limit)
    head = {
        "created": 1_800_000_000 + replica,
        "id": f"chatcmpl-{replica}",
        "model": "small",
        "system_fingerprint": "b1",
        "object": "chat.completion.chunk" if chat else "text_completion",
    }

    def usage(count):
        counts = {"completion_tokens": count, "prompt_tokens": prompt_tokens}
        details = {"prompt_tokens_details": {"cached_tokens": 2}}
        return {"usage": {**counts, "total_tokens": prompt_tokens + count, **details}}

    def timings(count):
        counts = {"cache_n": 2, "prompt_n": prompt_tokens - 2, "predicted_n": count}
        return {"timings": counts} if llama else {}

    def running(count):
        if llama:
            return timings(count) if asked.get("timings_per_token") else {}
        wanted = options.get("include_usage") and options.get("continuous_usage_stats")
        return usage(count) if wanted else {}

    def chunk(piece, counts, finish=None):
        delta = {"content": piece} if isinstance(piece, str) else piece
        said = {"delta": delta} if chat else {"text": delta.get("content", ""), "logprobs": None}
        return {"choices": [{"finish_reason": finish, "index": 0, **said}], **head, **counts}

    role = {"role": "assistant", "content": None if llama else ""}
    chunks = [chunk(role, running(0) if engine == "vllm" else {})] if chat else []
    chunks += [chunk(piece, running(count)) for piece, count in pieces]
    if llama and not chat:
        chunks.append(chunk({}, usage(total), finish))
    else:
        chunks.append(chunk({}, running(total) if engine == "vllm" else {}, finish))
        if options.get("include_usage"):
            chunks.append({"choices": [], **head, **usage(total)})
    chunks[-1].update(timings(total))
    return b"".join(map(event, chunks)) + b"data: [DONE]\n\n"


@dataclass
class Received:
    """A stream as its client sees it."""

    chunks: list = field(default_factory=list)
    error: dict | None = None
    done: bool = False

    @classmethod
    def of(cls, stream):
        received = cls()
        *events, rest = stream.decode().split("\n\n")
        assert not rest, "half an event reached the client"
        for data in (line.removeprefix("data: ") for line in events if not line.startswith(":")):
            assert not received.done
            assert not received.error
            if data == "[DONE]":
                received.done = True
            elif "error" in (chunk := json.loads(data)):
                received.error = chunk["error"]
            else:
                received.chunks.append(chunk)
        return received

    def of_choices(self, name):
        return [c[name] for chunk in self.chunks for c in chunk["choices"] if c.get(name)]

    def of_deltas(self, name):
        return [delta[name] for delta in self.of_choices("delta") if delta.get(name)]

    @property
    def text(self):
        return "".join(self.of_choices("text") + self.of_deltas("content"))

    @property
    def counts(self):
        names = ("prompt_tokens", "completion_tokens", "total_tokens")
        usages = [chunk["usage"] for chunk in self.chunks if "usage" in chunk]
        return [tuple(usage[name] for name in names) for usage in usages]
