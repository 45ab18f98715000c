"""A completion that is cut off reaches its client as if it had not been, or with an error."""

import json
import random
from functools import cache

import httpx2
import openai
import pytest

from supervisor.gateway import generations
from supervisor.gateway.generations import Generation
from tests.support import engines
from tests.support.engines import (
    CHAT,
    ENGINES,
    PROMPT,
    PROMPT_TOKENS,
    STORY,
    STORY_TEXT,
    STORY_TOKENS,
    TEXT,
    Received,
    event,
)

USAGE = {"stream_options": {"include_usage": True}}
CALL = [
    {
        "index": 0,
        "id": "call-1",
        "type": "function",
        "function": {"name": "tide", "arguments": '{"port"'},
    },
    {"index": 0, "function": {"arguments": ': "Leith"}'}},
]
CALLING = tuple(({"tool_calls": [part]}, 4) for part in CALL)


def generation_of(path=CHAT, **settings):
    return Generation.of("POST", path, json.dumps(engines.request(path, **settings)).encode())


def after(marker):
    """A cut at the end of the event that holds `marker`."""
    return lambda stream: stream[: stream.index(b"\n\n", stream.index(marker.encode())) + 2]


def relay(generation, cuts, engine="vllm", path=CHAT, story=STORY):
    """Each cut is applied to one replica's answer, and the replica after them survives."""
    out = b""
    for replica, cut in enumerate([*cuts, bytes]):
        stream = engines.answer(engine, path, generation.body, story, replica)
        out += generation.feed(cut(stream)) + generation.ended()
        if generation.done:
            return out
    raise AssertionError("a whole answer did not end the generation")


def assert_whole(stream, path, text=STORY_TEXT, tokens=STORY_TOKENS, finish="stop"):
    received = Received.of(stream)
    assert received.done
    assert received.text == text
    assert received.counts == [(PROMPT_TOKENS, tokens, PROMPT_TOKENS + tokens)]
    assert received.chunks[-1]["choices"] == []
    assert received.of_choices("finish_reason") == [finish]
    assert received.of_deltas("role") == (["assistant"] if path == CHAT else [])
    assert len({(chunk["id"], chunk["created"]) for chunk in received.chunks}) == 1
    assert not any("timings" in chunk for chunk in received.chunks)


@pytest.mark.parametrize("path", [CHAT, TEXT])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_stream_cut_at_any_byte_arrives_whole(engine, path):
    body = json.dumps(engines.request(path, max_tokens=50, **USAGE)).encode()
    whole = engines.answer(engine, path, Generation.of("POST", path, body).body)
    rest = cache(lambda body: engines.answer(engine, path, body, replica=1))
    streams, continued = set(), 0
    for cut in range(len(whole) + 1):
        generation = Generation.of("POST", path, body)
        out = generation.feed(whole[:cut]) + generation.ended()
        if not generation.done:
            out += generation.feed(rest(generation.body))
        streams.add(out)
        continued += generation.continuations
    for stream in streams:
        assert_whole(stream, path)
    assert continued > len(whole) / 2


@pytest.mark.parametrize("seed", range(4))
def test_many_cuts_in_any_pieces_keep_the_limit_and_the_counts(seed):
    draw = random.Random(seed)
    for _ in range(60):
        engine, path = draw.choice(ENGINES), draw.choice([CHAT, TEXT])
        limit = draw.randint(1, STORY_TOKENS + 1)
        generation, out, replica = generation_of(path, max_tokens=limit, **USAGE), b"", 0
        expected = Received.of(engines.answer(engine, path, generation.body))
        while not generation.done:
            stream = engines.answer(engine, path, generation.body, replica=replica)
            stream = stream.replace(b"\n\n", draw.choice([b"\n\n", b"\r\n\r\n"]))
            stream, size = stream[: draw.randint(0, 1500)], draw.choice([1, 7, 300])
            for at in range(0, len(stream), size):
                out += generation.feed(stream[at : at + size])
            out += generation.ended()
            replica += 1
        (finish,) = expected.of_choices("finish_reason")
        assert_whole(out, path, expected.text, min(limit, STORY_TOKENS), finish)


def test_the_next_request_keeps_the_settings_and_reduces_every_limit():
    limits = {"max_tokens": 20, "max_completion_tokens": 30, "min_tokens": 6, "n_predict": -1}
    generation = generation_of(temperature=0.25, stop=["x"], **limits)
    generation.feed(after("sea")(engines.answer("vllm", CHAT, generation.body)))

    assert generation.ended() == b": continued after 4 tokens\n\n"
    assert json.loads(generation.body) == {
        "messages": [
            {"role": "user", "content": PROMPT},
            {"role": "assistant", "content": "The sea 🌊"},
        ],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "timings_per_token": True,
        "temperature": 0.25,
        "stop": ["x"],
        "max_tokens": 16,
        "max_completion_tokens": 26,
        "min_tokens": 2,
        "n_predict": -1,
    }
    assert (generation.ended(), generation.continuations) == (b"", 1)


@pytest.mark.parametrize(("engine", "words"), [("vllm", 16), ("sglang", 16), ("llama.cpp", 30)])
def test_a_text_completion_keeps_the_engine_s_own_limit(engine, words):
    story = [(f" w{n}.", 1) for n in range(30)]
    out = relay(generation_of(TEXT), [after("w9.")], engine, TEXT, story)
    assert len(Received.of(out).text.split()) == words


def test_an_answer_that_the_client_began_is_extended():
    messages = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": "The"}]
    generation = generation_of(
        messages=messages, continue_final_message=True, add_generation_prompt=False
    )
    assert "The" + Received.of(relay(generation, [after("sea")])).text == STORY_TEXT
    assert len(json.loads(generation.body)["messages"]) == 2


@pytest.mark.parametrize("path", [CHAT, TEXT])
@pytest.mark.parametrize("engine", ENGINES)
def test_usage_is_not_given_unasked(engine, path):
    received = Received.of(relay(generation_of(path), [after("sea")], engine, path))
    assert received.text == STORY_TEXT
    assert all(chunk["choices"] for chunk in received.chunks)
    assert not any(chunk.keys() & {"usage", "timings"} for chunk in received.chunks)


def test_running_usage_counts_on_across_a_cut():
    options = {"include_usage": True, "continuous_usage_stats": True}
    cut = relay(generation_of(stream_options=options), [after("sea")])
    direct = engines.answer("vllm", CHAT, generation_of().body)
    assert Received.of(cut).counts == Received.of(direct).counts


def test_an_uncut_stream_keeps_the_details_of_its_usage():
    last = Received.of(relay(generation_of(**USAGE), [], "llama.cpp")).chunks[-1]
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": 2}


def test_text_is_passed_on_at_once_but_white_space_with_what_follows():
    generation = generation_of()
    events = engines.answer("vllm", CHAT, generation.body).split(b"\n\n")
    passed = [Received.of(generation.feed(one + b"\n\n")).text for one in events[1:7]]
    assert passed == ["The", " sea 🌊", "", "", '\n\n"data: ', "ends."]


def test_endless_white_space_is_not_held_for_ever():
    generation = generation_of()
    stream = engines.answer("vllm", CHAT, generation.body, [("\n", 1)] * 20)
    assert Received.of(generation.feed(stream[: stream.index(b'"stop"')])).text == "\n" * 18


def test_white_space_that_a_template_trimmed_is_not_doubled():
    generation = generation_of()
    first = engines.answer("vllm", CHAT, generation.body, [("One.\n\n", 1)])
    out = generation.feed(after("One")(first)) + generation.ended()
    out += generation.feed(engines.answer("vllm", CHAT, generation_of().body, [("\n\nTwo.", 2)]))
    assert Received.of(out).text == "One.\n\nTwo."


@pytest.mark.parametrize("before", [(), STORY[:2]], ids=["alone", "after text"])
@pytest.mark.parametrize("cut_after", ["tide", "Leith"])
def test_a_tool_call_arrives_whole_and_once(before, cut_after):
    story = (*before, *CALLING)
    out = relay(generation_of(**USAGE), [after(cut_after)], story=story)
    assert Received.of(out).of_deltas("tool_calls") == [[part] for part in CALL]
    assert_whole(out, CHAT, "".join(text for text, _ in before), sum(n for _, n in story) + 1)


def test_a_long_tool_call_keeps_the_stream_alive_and_memory_bounded():
    generation = generation_of()
    part = event({"choices": [{"delta": {"tool_calls": [{"function": {"name": "x" * 1000}}]}}]})
    assert generation.feed(part * 64) == b":\n\n"
    assert len(generation.feed(part * 4200)) > generations.MAX_HELD_BYTES
    assert "too long to hold back" in Received.of(generation.ended()).error["message"]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_continues_only_once_the_answer_has_begun(name):
    story = (({name: "Hmm"}, 2), *STORY)
    generation = generation_of(**USAGE)
    assert_whole(relay(generation, [after("sea")], story=story), CHAT, tokens=STORY_TOKENS + 2)
    assert json.loads(generation.body)["messages"][-1][name] == "Hmm"

    cut_early = Received.of(relay(generation_of(), [after("Hmm")], story=story))
    assert "not yet begun its answer" in cut_early.error["message"]


@pytest.mark.parametrize(
    ("story", "cause"),
    [
        ([("<think>", 1), (" sea", 1)], "not yet begun its answer"),
        ([(" sea", 1), ({"reasoning": "Hmm"}, 1)], "began to reason again"),
        ([("x" * 2**20 + "y", 1), (" sea", 1)], "text is over 1 MiB"),
        ([({"content": 7}, 1), (" sea", 1)], "not a completion's chunk"),
    ],
)
def test_an_answer_that_cannot_continue_says_why(story, cause):
    out = relay(generation_of(), [after("sea")], story=story)
    assert cause in json.loads(out.split(b"data: ")[-1])["error"]["message"]


@pytest.mark.parametrize(
    ("path", "settings", "cause"),
    [
        (CHAT, {"n": 2}, "several choices"),
        (CHAT, {"response_format": {"type": "json_object"}}, "`response_format`"),
        (CHAT, {"grammar": 'root ::= "a"'}, "`grammar`"),
        (CHAT, {"structured_outputs": {"regex": "a+"}}, "`structured_outputs`"),
        (CHAT, {"tool_choice": "required"}, "`tool_choice`"),
        (CHAT, {"messages": [{"role": "assistant", "content": "A"}]}, "continue_final_message"),
        (CHAT, {"messages": 7}, "cannot be read"),
        (TEXT, {"echo": True}, "`echo`"),
        (TEXT, {"prompt": [1, 2]}, "not text"),
        (TEXT, {"prompt": ["a", "b"]}, "several choices"),
    ],
)
def test_a_request_that_cannot_continue_is_retried_before_its_text_and_fails_after(
    path, settings, cause
):
    generation = generation_of(path, **settings)
    first = generation.body
    assert (generation.ended(), generation.done, generation.body) == (b"", False, first)

    stream = engines.answer("vllm", path, generation_of(path).body)
    received = Received.of(generation.feed(after("sea")(stream)) + generation.ended())
    assert (received.text, received.done, generation.done) == ("The sea 🌊", False, True)
    assert cause in received.error["message"]


def test_several_choices_pass_unchanged():
    body = json.dumps(engines.request(CHAT, n=2, **USAGE)).encode()
    generation, stream = Generation.of("POST", CHAT, body), engines.answer("vllm", CHAT, body)
    assert (generation.body, generation.feed(stream)) == (body, stream)


def test_an_engine_that_does_not_count_is_not_guessed_at():
    generation = generation_of()
    out = generation.feed(event({"choices": [{"delta": {"content": "The"}}]})) + generation.ended()
    assert "does not count" in Received.of(out).error["message"]


@pytest.mark.parametrize(
    "last_words",
    [
        {"error": {"message": "EngineCore encountered an issue", "code": 500}},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "abort"}]},
    ],
)
def test_an_engine_that_reports_its_own_death_is_continued(last_words):
    def die(stream):
        return after("sea")(stream) + event(last_words) + generations.DONE

    assert_whole(relay(generation_of(**USAGE), [die]), CHAT)


def test_an_engine_s_refusal_is_passed_on_and_its_failure_quoted():
    refusal = event({"error": {"message": "too long", "code": 400}})
    generation = generation_of()
    assert (generation.feed(refusal + generations.DONE), generation.done) == (refusal, True)

    generation = generation_of()
    generation.feed(event({"error": {"message": "out of memory", "code": 500}}))
    assert "out of memory" in Received.of(generation.fail("no replica is left")).error["message"]


def test_an_event_without_end_is_refused():
    generation = generation_of()
    out = b"".join(generation.feed(b"x" * 65536) for _ in range(80))
    assert "over 4 MiB" in Received.of(out).error["message"]


def test_damaged_streams_never_raise():
    draw = random.Random(0)
    wrong = [b"null", b"7", b"[]", b"[7]", b"{}", b'"\\ud800"', b'"\xff"', b"[" * 5000, b"\n\n"]
    for _ in range(500):
        generation = generation_of(**USAGE)
        stream = engines.answer(draw.choice(ENGINES), CHAT, generation.body)
        out = generation.feed(after("sea")(stream)) + generation.ended()
        at = stream.index(b":", draw.randrange(len(stream) - 20)) + 1
        damaged = stream[:at] + draw.choice(wrong) + draw.choice([b"", b',"was":']) + stream[at:]
        out += generation.feed(damaged) + generation.ended()
        assert generation.done
        assert out.endswith((generations.DONE, b'"cut_off"}}\n\n'))


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("GET", CHAT, b'{"stream": true}'),
        ("POST", "/v1/embeddings", b'{"stream": true}'),
        ("POST", CHAT, b'{"stream": false}'),
        ("POST", CHAT, b'{"stream": true, "max_tokens": "many"}'),
        ("POST", CHAT, b'{"stream": true, "stream_options": 7}'),
        ("POST", CHAT, b"[]"),
        ("POST", CHAT, b"\xff"),
        pytest.param("POST", CHAT, b'{"stream": true, "a": ' + b"[" * 100_000, id="deep"),
    ],
)
def test_other_requests_are_left_to_the_relay(method, path, body):
    assert Generation.of(method, path, body) is None


def read_with_openai(stream):
    def respond(_):
        return httpx2.Response(200, content=stream, headers={"content-type": "text/event-stream"})

    http = httpx2.Client(transport=httpx2.MockTransport(respond))
    client = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=http)
    with client, client.chat.completions.stream(model="small", messages=[]) as events:
        return events.get_final_completion()


def test_the_openai_client_assembles_a_continued_stream():
    story = (*STORY, *CALLING)
    out = relay(generation_of(**USAGE), [after("sea"), after("tide")], story=story)
    completion = read_with_openai(out)
    message = completion.choices[0].message
    assert (message.role, message.content) == ("assistant", STORY_TEXT)
    assert [call.function.arguments for call in message.tool_calls] == ['{"port": "Leith"}']
    assert completion.usage.completion_tokens == STORY_TOKENS + 8


def test_the_openai_client_raises_what_cannot_continue():
    out = relay(generation_of(response_format={"type": "json_object"}), [after("sea")])
    with pytest.raises(openai.APIError, match="cut off: it cannot continue") as raised:
        read_with_openai(out)
    assert raised.value.code == "cut_off"
