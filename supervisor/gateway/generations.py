"""One streamed completion, carried on from replica to replica. No I/O.

The relay sends `body` to a replica, gives what comes back to `feed`, and calls `ended` when that
answer stops for any reason. It writes what those return to the client, and repeats until `done`.

A continuation asks for the rest of the text that the client has. So the client is given only what
an engine can go on from, and the rest is held until more follows: see `_must_wait`.
"""

from typing import Any, Self

import msgspec

from supervisor.gateway.completions import (
    UNREADABLE,
    CannotContinue,
    CompletionRequest,
    decode_fields,
)

MAX_EVENT_BYTES = 4 << 20
# Past these two the stream goes on, but can no longer continue.
MAX_TEXT_BYTES = 1 << 20
MAX_HELD_BYTES = 4 << 20
MAX_BLANK_CHUNKS = 8
# While a long tool call is held, proxies and clients must not take the stream for dead.
HELD_CHUNKS_PER_KEEP_ALIVE = 64

DONE = b"data: [DONE]\n\n"


class _Delta(msgspec.Struct):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[msgspec.Raw] | None = None
    function_call: dict[str, msgspec.Raw] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta = msgspec.field(default_factory=_Delta)
    text: str | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Timings(msgspec.Struct):
    predicted_n: int
    prompt_n: int = 0
    cache_n: int = 0


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    timings: _Timings | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_encode = msgspec.json.Encoder().encode


class _Answer(msgspec.Struct):
    """What is known of one replica's answer, and lost with it."""

    tokens_before: int = 0
    resumed: bool = False  # the client has had chunks from an earlier replica
    unread: bytearray = msgspec.field(default_factory=bytearray)
    abandoned: bool = False
    # A chat template may trim this from the end of the text, and the model then writes it again.
    trailing_space: str = ""
    held: list[bytes] = []
    held_bytes: int = 0
    held_text: str = ""
    calling: bool = False
    finished: bool = False
    # These include `tokens_before`. Tokens whose text the engine still keeps back, as a possible
    # stop string, are generated again by the next replica.
    tokens: int | None = None
    tokens_of_text: int | None = None
    usage: dict[str, Any] | None = None  # the fields of the last chunk that had any


class Generation:
    def __init__(self, request: CompletionRequest) -> None:
        self.done = False
        self.failure: str | None = None
        self.continuations = 0
        self._request = request
        self._changes: dict[str, Any] = {}
        self._answer = _Answer()
        self._started = False
        self._identity: dict[str, Any] = {}
        self._text = bytearray()
        self._reasoning = bytearray()
        self._reasoning_field = ""
        self._reasoned_at = 0  # how much of the text there was at the last reasoning
        self._tokens: int | None = 0
        self._prompt_tokens: int | None = None
        self._counts_by_timings = False
        self._obstacle: str | None = None
        self._engine_error: str | None = None

    @classmethod
    def of(cls, method: str, path: str, body: bytes) -> Self | None:
        """None unless this asks for a streamed chat or text completion."""
        request = CompletionRequest.read(path, body) if method == "POST" else None
        return cls(request) if request else None

    @property
    def body(self) -> bytes:
        """The request for the next replica."""
        return self._request.encode(self._changes)

    @property
    def tokens(self) -> int:
        """How many the client has, as far as the engine has said."""
        return self._tokens or 0

    def feed(self, data: bytes) -> bytes:
        """Takes the replica's next bytes, and returns whole events for the client."""
        answer = self._answer
        if self.done or answer.abandoned:
            return b""
        data = data.replace(b"\r", b"")
        answer.unread += data
        out = b""
        end = answer.unread.rfind(b"\n\n", -len(data) - 1)
        if end >= 0:
            events = bytes(answer.unread[:end]).split(b"\n\n")
            del answer.unread[: end + 2]
            out = b"".join([self._take_event(event) for event in events])
        if len(answer.unread) > MAX_EVENT_BYTES:
            out += self.fail(f"the replica sent an event of over {MAX_EVENT_BYTES >> 20} MiB")
        return out

    def ended(self) -> bytes:
        """The replica's answer has stopped. Unless this sets `done`, `body` asks for the rest."""
        answer = self._answer
        if self.done:
            return b""
        if answer.finished and not answer.held:
            return self._close()
        try:
            return self._continue()
        except CannotContinue as why:
            if answer.finished:
                return self._close()
            return self.fail(f"it cannot continue, because {why}")

    def fail(self, reason: str) -> bytes:
        """Ends the stream with the error event that OpenAI's clients raise."""
        if self.done:
            return b""
        self.done, self.failure = True, reason
        message = f"The generation was cut off: {reason}."
        if self._engine_error:
            message += f" The engine said: {self._engine_error}"
        error = {"message": message, "type": "server_error", "param": None, "code": "cut_off"}
        return _event({"error": error})

    def _continue(self) -> bytes:
        if self._obstacle:
            raise CannotContinue(self._obstacle)
        text = self._text.decode()
        reasoning_open = self._reasoning and not self._text[self._reasoned_at :].strip()
        if reasoning_open or (self._request.chat and _inside_think_tag(text)):
            raise CannotContinue("the model had reasoned, but not yet begun its answer")
        if not text:
            self._answer = _Answer(resumed=self._started)
            return b""
        tokens = self._tokens
        if tokens is None:
            raise CannotContinue("the engine does not count the tokens in its chunks")
        limits = self._request.limits_after(tokens, default_limit=not self._counts_by_timings)
        if min(limits.values(), default=1) <= 0:
            return self._close_at_limit()
        reasoning = {self._reasoning_field: self._reasoning.decode()} if self._reasoning else {}
        prefill = self._request.prefilled(text, reasoning)
        self._changes = {**prefill, **limits, **self._request.minimum_after(tokens)}
        advanced = tokens > self._answer.tokens_before
        space = text[len(text.rstrip()) :] if self._request.chat else ""
        self._answer = _Answer(tokens_before=tokens, resumed=True, trailing_space=space)
        if not advanced:
            return b""
        self.continuations += 1
        return b": continued after %d tokens\n\n" % tokens

    def _take_event(self, event: bytes) -> bytes:
        if self.done or self._answer.abandoned:
            return b""
        lines = [line[5:] for line in event.split(b"\n") if line.startswith(b"data:")]
        data = b" ".join(lines).strip()
        if not data:
            return event + b"\n\n"
        if data == b"[DONE]":
            return self._close()
        try:
            chunk = _decode_chunk(data)
            if chunk.error:
                return self._take_error(chunk.error, event)
            if not self._request.several_choices:
                return self._take_chunk(chunk, data)
            self._obstacle = "it has several choices"
        except UNREADABLE:
            self._obstacle = "the engine sent an event that is not a completion's chunk"
        return self._release() + event + b"\n\n"

    def _take_error(self, error: Any, event: bytes) -> bytes:
        match error:
            case {"code": int(status), "message": str(message)} if status >= 500:
                # So an engine reports its own death, when its HTTP server outlives it.
                self._engine_error = message[:500]
                self._answer.abandoned = True
                return b""
        self.done, self.failure = True, "the engine refused the request"
        return event + b"\n\n"

    def _take_chunk(self, chunk: _Chunk, data: bytes) -> bytes:
        answer = self._answer
        fields: dict[str, Any] = decode_fields(data)
        if not self._identity:
            names = fields.keys() & {"id", "created", "model", "object"}
            self._identity = {name: fields[name].copy() for name in sorted(names)}
        elif answer.resumed:
            fields.update(self._identity)
        tokens = self._count(chunk, fields)
        if not chunk.choices:
            passed = b"" if chunk.usage else _event(fields)
            return (self._release() if answer.finished else b"") + passed
        choice = chunk.choices[0]
        if choice.finish_reason == "abort":  # vLLM and SGLang, as they shut down
            answer.abandoned = True
            return b""
        if answer.resumed and not self._splice(choice, fields):
            return b""
        return self._take_choice(choice, fields, tokens)

    def _take_choice(self, choice: _Choice, fields: dict[str, Any], tokens: int | None) -> bytes:
        answer, delta = self._answer, choice.delta
        text = delta.content or choice.text or ""
        if thought := delta.reasoning_content or delta.reasoning:
            if answer.tokens_before and answer.tokens_of_text is None:
                return self.fail("the next replica began to reason again")
            self._reasoning_field = "reasoning_content" if delta.reasoning_content else "reasoning"
            self._reasoned_at = len(self._text)
            self._remember(self._reasoning, thought)
        if text:
            answer.held_text += text
            answer.tokens_of_text = tokens
        answer.calling |= bool(delta.tool_calls or delta.function_call)
        answer.finished |= choice.finish_reason is not None
        answer.held.append(_event(fields))
        answer.held_bytes += len(answer.held[-1])
        opening = bool(delta.role) and not text
        visible = bool(thought) or opening or bool(text.strip())
        if not self._must_wait(visible, tokens):
            return self._release()
        return b"" if len(answer.held) % HELD_CHUNKS_PER_KEEP_ALIVE else b":\n\n"

    def _must_wait(self, visible: bool, tokens: int | None) -> bool:
        answer = self._answer
        if answer.held_bytes > MAX_HELD_BYTES:
            self._obstacle = "part of a tool call too long to hold back was delivered"
        if self._obstacle:
            return False
        if answer.finished:
            # The token that ended it is counted only in the chunk after this one.
            return self._request.wants_usage and tokens is None
        if answer.calling:
            return True
        # White space at the end of a prompt is trimmed, or split into other tokens than it had.
        return not visible and len(answer.held) <= MAX_BLANK_CHUNKS

    def _count(self, chunk: _Chunk, fields: dict[str, Any]) -> int | None:
        """Notes the chunk's counts, and leaves in `fields` those that the client asked for."""
        answer = self._answer
        if not self._request.wants_timings:
            fields.pop("timings", None)
        if chunk.usage:
            prompt, tokens = chunk.usage.prompt_tokens, chunk.usage.completion_tokens
        elif timings := chunk.timings:
            prompt, tokens = max(timings.cache_n, 0) + timings.prompt_n, timings.predicted_n
            self._counts_by_timings = True
        else:
            return None
        answer.tokens = answer.tokens_before + tokens
        if not answer.tokens_before:
            self._prompt_tokens = prompt
        if chunk.usage:
            if answer.tokens_before:
                fields["usage"] = self._usage(answer.tokens)
            answer.usage = fields.copy() if not chunk.choices else {"usage": fields["usage"]}
            if not self._request.wants_running_usage:
                del fields["usage"]
        else:
            answer.usage = None
        return answer.tokens

    def _splice(self, choice: _Choice, fields: dict[str, Any]) -> bool:
        """Takes out what a later replica repeats. False if that leaves nothing of the chunk."""
        answer, delta = self._answer, choice.delta
        if answer.tokens_of_text is not None and not delta.role:
            return True
        edited = msgspec.json.decode(fields["choices"])
        for part in (fields, edited[0]):
            part.pop("prompt_token_ids", None)
        if delta.content and answer.trailing_space:
            delta.content = delta.content.removeprefix(answer.trailing_space)
            edited[0]["delta"]["content"] = delta.content
            answer.trailing_space = ""
        fields["choices"] = edited
        if not delta.role:
            return True
        delta.role = None
        del edited[0]["delta"]["role"]
        return any(edited[0]["delta"].values()) or choice.finish_reason is not None

    def _release(self) -> bytes:
        answer = self._answer
        if answer.held_text:
            self._remember(self._text, answer.held_text)
            self._tokens = answer.tokens_of_text
        out = b"".join(answer.held)
        self._started |= bool(out)
        answer.held.clear()
        answer.held_bytes, answer.held_text = 0, ""
        return out

    def _remember(self, kept: bytearray, text: str) -> None:
        if len(kept) <= MAX_TEXT_BYTES:
            kept += text.encode()
        else:
            self._obstacle = f"its text is over {MAX_TEXT_BYTES >> 20} MiB"

    def _close_at_limit(self) -> bytes:
        self._answer = _Answer(tokens=self._tokens)
        empty: dict[str, Any] = {"delta": {}} if self._request.chat else {"text": ""}
        choice = {"index": 0, **empty, "finish_reason": "length"}
        return _event({**self._identity, "choices": [choice]}) + self._close()

    def _close(self) -> bytes:
        answer = self._answer
        self.done = True
        out = self._release()
        if self._request.wants_usage and answer.tokens is not None:
            usage = answer.usage or {"usage": self._usage(answer.tokens)}
            out += _event({**self._identity, "choices": [], **usage})
        return out + DONE

    def _usage(self, tokens: int) -> dict[str, int]:
        prompt = self._prompt_tokens or 0
        return {
            "prompt_tokens": prompt,
            "completion_tokens": tokens,
            "total_tokens": prompt + tokens,
        }


def _event(fields: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % _encode(fields)


def _inside_think_tag(text: str) -> bool:
    """An engine that runs without a reasoning parser leaves the tags in the text."""
    return text.lstrip().startswith("<think>") and "</think>" not in text
