"""llama.cpp's real server with SmolLM2-135M, where `make test-engine` installs them."""

import os
import re
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import httpx2
import openai

from tests.support.waiting import free_port, wait_for

ENGINE = Path(__file__).parents[2] / ".tools" / "engine"
# In a batch the engine rounds differently, and its greedy answers then depend on what else it is
# serving. One token at a time, only the gateway can make an answer differ.
REPEATABLE = {"LLAMA_ARG_UBATCH": "1"}


@contextmanager
def llama_server(*flags):
    """Yields the process and its URL."""
    port = free_port()
    command = [ENGINE / "llama/bin/llama-server", "--model", ENGINE / "model.gguf", *flags]
    command += ["--port", str(port), "--threads", "1", "--parallel", "1", "--ctx-size", "1024"]
    url = f"http://127.0.0.1:{port}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | REPEATABLE, **quiet) as process:

        def ready():
            assert process.poll() is None, f"it exited: {command}"
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health").is_success

        try:
            wait_for(ready, "llama-server to load its model")
            yield process, url
        finally:
            process.kill()


@dataclass(frozen=True)
class Question:
    prompt: str
    chat: bool
    max_tokens: int

    @property
    def path(self):
        return "/v1/chat/completions" if self.chat else "/v1/completions"

    @property
    def settings(self):
        messages = [{"role": "user", "content": self.prompt}]
        asked = {"messages": messages} if self.chat else {"prompt": self.prompt}
        return {"model": "smol", "temperature": 0, "max_tokens": self.max_tokens, **asked}


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: str
    counts: tuple  # of the prompt, the completion and both


class Uninterrupted:
    """An answer straight from an engine, with what is needed to explain one that differs."""

    def __init__(self, url, question):
        self.url = url
        self.question = question
        asked = {**question.settings, "n_probs": 1}
        reply = httpx.post(url + question.path, json=asked, timeout=200).raise_for_status().json()
        (choice,) = reply["choices"]
        text = choice["message"]["content"] if question.chat else choice["text"]
        names = ("prompt_tokens", "completion_tokens", "total_tokens")
        counts = tuple(reply["usage"][name] for name in names)
        self.completion = Completion(text, choice["finish_reason"], counts)
        self.tokens = choice["logprobs"]["content"]

    def compare(self, completion, cuts):
        """`equal`, or why not. Fails if there is no reason. `cuts` are counts of tokens."""
        if completion == self.completion:
            return "equal"
        problem = f"{completion}, cut after {cuts}, differs from {self.completion}"
        split = next((cut for cut in cuts if not self._tokenised_alike(cut)), None)
        assert split, problem
        assert completion.text.startswith(self._text(split)), problem
        assert completion.counts[0] == self.completion.counts[0], problem
        assert completion.counts[1] <= self.question.max_tokens, problem
        return f"{self._text(split)!r} splits into other tokens as a prompt"

    def _text(self, count):
        return "".join(token["token"] for token in self.tokens[:count])

    def _tokenised_alike(self, count):
        before = "assistant\n" if self.question.chat else self.question.prompt
        asked = {"content": before + self._text(count)}
        ids = httpx.post(f"{self.url}/tokenize", json=asked, timeout=60).json()["tokens"]
        return ids[-count:] == [token["id"] for token in self.tokens[:count]]


def cuts_in(stream):
    """After how many tokens the gateway says that it continued."""
    return [int(n) for n in re.findall(rb"^: continued after (\d+) tokens$", stream, re.MULTILINE)]


class _Recording(httpx2.SyncByteStream):
    def __init__(self, stream, copy):
        self.stream, self.copy = stream, copy

    def __iter__(self):
        for data in self.stream:
            self.copy.extend(data)
            yield data

    def close(self):
        self.stream.close()


def stream_with_openai(endpoint, token, question, on_text=lambda: None):
    """Returns the Completion and its cuts. The client's own retries are off."""
    raw = bytearray()

    def record(response):
        response.stream = _Recording(response.stream, raw)

    http = httpx2.Client(event_hooks={"response": [record]})
    options = {"base_url": endpoint + "v1", "api_key": token, "max_retries": 0, "timeout": 200}
    text, chunks = "", []
    with openai.OpenAI(http_client=http, **options) as client:
        api = client.chat.completions if question.chat else client.completions
        asked = {"stream": True, "stream_options": {"include_usage": True}, **question.settings}
        for chunk in api.create(**asked):
            chunks.append(chunk)
            for choice in chunk.choices:
                if piece := choice.delta.content if question.chat else choice.text:
                    text += piece
                    on_text()
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert len({chunk.id for chunk in chunks}) == 1
    assert not question.chat or sum(bool(choice.delta.role) for choice in choices) == 1
    (finish_reason,) = (choice.finish_reason for choice in choices if choice.finish_reason)
    (usage,) = (chunk.usage for chunk in chunks if chunk.usage)
    counts = (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens)
    return Completion(text, finish_reason, counts), cuts_in(raw)
