"""A client's request for a streamed completion, and the request that continues it."""

from typing import Any, Self

import msgspec
from msgspec import Raw

# Values stay undecoded, so that a large prompt costs no objects and reaches the replica unchanged.
decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

LIMITS = ("max_tokens", "max_completion_tokens", "n_predict")
# An engine would apply these from their start to the second half of the text.
GRAMMARS = (
    "ebnf",
    "grammar",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "json_schema",
    "regex",
    "structural_tag",
    "structured_outputs",
)
# What vLLM and SGLang allow a text completion that names no limit. llama.cpp sets none.
DEFAULT_TEXT_LIMIT = 16


class CannotContinue(Exception):
    """Its message completes "cannot continue, because ..."."""


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _Settings(msgspec.Struct):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    timings_per_token: bool | None = None
    n: int | None = None
    n_cmpl: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None
    min_tokens: int | None = None


class CompletionRequest:
    def __init__(self, body: bytes, settings: _Settings, *, chat: bool) -> None:
        self._body = body
        self._fields = decode_fields(body)
        self._settings = settings
        self.chat = chat
        options = settings.stream_options or _StreamOptions()
        self.wants_usage = bool(options.include_usage)
        self.wants_running_usage = bool(options.continuous_usage_stats)
        self.wants_timings = bool(settings.timings_per_token)
        self.several_choices = max(settings.n or 1, settings.n_cmpl or 1, self._prompts()) > 1

    @classmethod
    def read(cls, path: str, body: bytes) -> Self | None:
        """None for anything else, including a request that the engine is going to refuse."""
        path = "/" + path.partition("?")[0].strip("/")
        if not path.endswith("/completions"):
            return None
        try:
            settings = msgspec.json.decode(body, type=_Settings, strict=False)
            if not settings.stream:
                return None
            return cls(body, settings, chat=path.endswith("/chat/completions"))
        except UNREADABLE:
            return None

    def encode(self, changes: dict[str, Any]) -> bytes:
        """The request with `changes`, asking each engine in its own way to count in every chunk."""
        if self.several_choices:
            return self._body
        given = self._fields.get("stream_options") if self._settings.stream_options else None
        options = decode_fields(given or b"{}")
        counting = {
            "stream_options": {**options, "include_usage": True, "continuous_usage_stats": True},
            "timings_per_token": True,
        }
        return msgspec.json.encode({**self._fields, **counting, **changes})

    def limits_after(self, tokens: int, *, default_limit: bool) -> dict[str, int]:
        """What is left of each limit that the request has."""
        limits = {name: getattr(self._settings, name) for name in LIMITS}
        if default_limit and not self.chat and "max_tokens" not in self._fields:
            limits["max_tokens"] = DEFAULT_TEXT_LIMIT if tokens < DEFAULT_TEXT_LIMIT else None
        # To llama.cpp a negative limit means none.
        return {name: n - tokens for name, n in limits.items() if n is not None and n >= 0}

    def minimum_after(self, tokens: int) -> dict[str, int]:
        minimum = self._settings.min_tokens
        return {"min_tokens": max(minimum - tokens, 0)} if minimum else {}

    def prefilled(self, text: str, reasoning: dict[str, str]) -> dict[str, Any]:
        """The changes that make an engine go on after `text`."""
        try:
            self._refuse_grammars()
            if self._value("echo"):
                raise CannotContinue("`echo` mixes the prompt into the text")
            if self.chat:
                return self._prefilled_chat(text, reasoning)
            match self._value("prompt"):
                case str(prompt) | [str(prompt)]:
                    return {"prompt": prompt + text}
            raise CannotContinue("its prompt is not text")
        except UNREADABLE as error:
            raise CannotContinue(f"its request cannot be read: {error}") from error

    def _prefilled_chat(self, text: str, reasoning: dict[str, str]) -> dict[str, Any]:
        messages = msgspec.json.decode(self._fields.get("messages", b"[]"), type=list[Raw])
        answer: dict[Any, Any] = {"role": "assistant", "content": text, **reasoning}
        is_prefilled = self._value("continue_final_message")
        match msgspec.json.decode(messages[-1]) if messages else None:
            case {"role": "assistant", "content": str(begun), **others} if is_prefilled:
                answer = {**others, **answer, "content": begun + text}
                messages.pop()
            case {"role": "assistant"}:
                # llama.cpp goes on with such a message, while vLLM starts another.
                raise CannotContinue(
                    "its last message is the assistant's, "
                    "which needs plain text and `continue_final_message`"
                )
        return {
            "messages": [*messages, answer],
            "continue_final_message": True,
            "add_generation_prompt": False,
        }

    def _refuse_grammars(self) -> None:
        used = [name for name in GRAMMARS if self._value(name)]
        if self._value("response_format") not in (None, {}, {"type": "text"}):
            used.append("response_format")
        if self._value("tool_choice") not in (None, "auto", "none"):
            used.append("tool_choice")
        if used:
            raise CannotContinue(f"`{used[0]}` cannot be applied from the middle of a text")

    def _prompts(self) -> int:
        prompt = self._fields.get("prompt")
        if self.chat or not prompt or memoryview(prompt)[0] != ord("["):
            return 1
        items = msgspec.json.decode(prompt, type=list[Raw])
        token_ids = any(bytes(item).isdigit() for item in items)
        return 1 if token_ids else len(items)

    def _value(self, name: str) -> Any:
        return msgspec.json.decode(self._fields.get(name, b"null"))
