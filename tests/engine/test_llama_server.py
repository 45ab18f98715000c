"""What the gateway assumes of an engine holds for llama.cpp's real server."""

import json
from contextlib import suppress

import httpx
import pytest

from supervisor.gateway.generations import Generation
from tests.support import engines
from tests.support.engines import CHAT, TEXT, Received
from tests.support.llama import Completion, Question, Uninterrupted, cuts_in, llama_server

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900)]

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
# SmolLM2's own template knows no tools.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


@pytest.fixture(scope="module")
def url():
    with llama_server() as (_, url):
        yield url


def post(url, body):
    return httpx.post(url, content=body, timeout=200).raise_for_status().content


def generation_of(path, settings):
    return Generation.of("POST", path, json.dumps({**settings, **STREAM}).encode())


def cut_at_each_event(url, path, settings):
    """The uncut stream as its client gets it, and then each stream that a cut gives."""
    whole = post(url + path, generation_of(path, settings).body)
    yield generation_of(path, settings).feed(whole)
    events, answers = whole.split(b"\n\n")[:-1], {}
    for count in range(1, len(events)):
        generation = generation_of(path, settings)
        out = generation.feed(b"\n\n".join([*events[:count], b""])) + generation.ended()
        if not generation.done:
            if generation.body not in answers:
                answers[generation.body] = post(url + path, generation.body)
            out += generation.feed(answers[generation.body])
        yield out


def completion_in(stream):
    received = Received.of(stream)
    assert received.done, received.error
    return Completion(received.text, *received.of_choices("finish_reason"), *received.counts)


@pytest.mark.parametrize(
    "question",
    [
        Question("What is the capital of France?", chat=True, max_tokens=30),
        Question("Write a Python function that adds two numbers.", chat=True, max_tokens=20),
        Question("Shopping list:\n\n1. Eggs\n\n2.", chat=False, max_tokens=12),
        Question("😀😀😀😀", chat=False, max_tokens=9),
    ],
    ids=["ends by itself", "code", "blank lines", "several tokens a chunk"],
)
def test_a_cut_after_any_token_changes_nothing(url, question):
    expected = Uninterrupted(url, question)
    streams = list(cut_at_each_event(url, question.path, question.settings))
    assert sum(bool(cuts_in(stream)) for stream in streams) >= 2
    assert {completion_in(stream) for stream in streams} == {expected.completion}


def test_a_stop_string_is_found_across_a_cut(url):
    settings = {**Question("1, 2, 3,", chat=False, max_tokens=20).settings, "stop": [", 6"]}
    completions = {completion_in(stream) for stream in cut_at_each_event(url, TEXT, settings)}
    assert completions == {Completion(" 4, 5", "stop", (8, 8, 16))}


def test_a_tool_call_arrives_whole_after_a_cut():
    sea = {"type": "object", "properties": {"sea": {"enum": ["North"]}}, "required": ["sea"]}
    call = {"type": "function", "function": {"name": "tide", "arguments": '{"sea": "North"}'}}
    ask = {"role": "user", "content": "Tides?"}
    settings = {
        # So small a model has to be shown how.
        "messages": [ask, {"role": "assistant", "tool_calls": [call]}] * 2 + [ask],
        "tools": [{"type": "function", "function": {"name": "tide", "parameters": sea}}],
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": 50,
    }
    with llama_server("--chat-template", TEMPLATE) as (_, url):
        streams = list(cut_at_each_event(url, CHAT, settings))
    assert len(streams) > 4
    for received in map(Received.of, streams):
        parts = [part["function"] for (part,) in received.of_deltas("tool_calls")]
        assert [part["name"] for part in parts if "name" in part] == ["tide"], received.text
        assert json.loads("".join(part["arguments"] for part in parts)) == {"sea": "North"}


def test_a_stream_goes_on_when_its_server_is_killed(url):
    question = Question("Tell me about the sea.", chat=True, max_tokens=40)
    generation, out = generation_of(CHAT, question.settings), b""
    with (
        llama_server() as (process, doomed),
        suppress(httpx.TransportError),
        httpx.stream("POST", doomed + CHAT, content=generation.body, timeout=200) as reply,
    ):
        for data in reply.iter_bytes():
            out += generation.feed(data)
            if generation.tokens >= 5:
                process.kill()
    out += generation.ended()
    out += generation.feed(post(url + CHAT, generation.body))

    assert len(cuts_in(out)) == 1
    assert completion_in(out) == Uninterrupted(url, question).completion


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_the_quick_tests_stand_in_writes_what_the_server_does(url, path):
    def shape(stream):
        return [
            (
                set(chunk),
                [(set(choice), set(choice.get("delta", ()))) for choice in chunk["choices"]],
            )
            for chunk in Received.of(stream).chunks
        ]

    body = generation_of(path, engines.request(path, max_tokens=2, temperature=0)).body
    stand_in = engines.answer("llama.cpp", path, body, [("a", 1)] * 3)
    assert shape(stand_in) == shape(post(url + path, body))
