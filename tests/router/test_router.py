"""The router on real Triton, in front of the stand-ins for TensorRT-LLM."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue

import numpy as np
import pytest
import urllib3

from tests.e2e.cluster import eventually
from tests.llm import tiny
from tests.llm.server import as_input, slow_engines
from tests.router.conftest import RUNTIME
from tests.soak import SOAK
from triton_lora.identity.names import ROUTER
from triton_lora.sandbox.text_clients import text_request

PROMPT = tiny.PROMPTS[0]
both_backends = pytest.mark.parametrize("name", ["red", "later"])


@both_backends
@pytest.mark.parametrize("prompt", [*tiny.PROMPTS, tiny.ENDING_PROMPT])
def test_whole_and_streamed_answers_equal_pefts(served, name, prompt):
    text, reason = served.text(name, prompt), "stop" if prompt == tiny.ENDING_PROMPT else "length"

    whole = served.server.generate(name, prompt, tiny.TOKENS)
    pieces = list(served.server.stream(name, text_request(prompt, tiny.TOKENS, stream=True)))

    assert (whole["text_output"], whole["finish_reason"]) == (text, reason)
    assert "cum_log_probs" not in whole
    assert "".join(each["text_output"].item().decode() for each in pieces) == text
    reasons = [each["finish_reason"].item().decode() for each in pieces]
    assert len(pieces) >= 3
    assert reasons == [*[""] * (len(pieces) - 1), reason]


def test_http_streams_server_sent_events(served):
    url = f"http://{served.server.http}/v2/models/red/generate_stream"
    body = {"text_input": PROMPT, "max_tokens": tiny.TOKENS, "stream": True}

    lines = urllib3.request("POST", url, json=body, timeout=60).data.decode().split("\n\n")

    pieces = [json.loads(each.removeprefix("data: "))["text_output"] for each in lines if each]
    assert (len(pieces), "".join(pieces)) == (tiny.TOKENS, served.text("red"))


def test_log_probabilities_are_the_adapters(served):
    answer = served.server.generate("red", PROMPT, 3, return_log_probs=True)

    expected = sum(served.references["red"].answer(PROMPT, 3).log_probs)
    assert answer["cum_log_probs"] == pytest.approx(expected, abs=0.05)


def test_evicted_weights_are_sent_again_by_one_of_many_requests(served):
    for name in ("red", "green", "blue", "white"):
        served.server.generate(name, PROMPT, 1)
    before = served.weights_sent("red")

    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda _: served.server.generate("red", PROMPT, 4), range(12)))

    assert {each["text_output"] for each in answers} == {served.text("red", tokens=4)}
    assert served.weights_sent("red") == before + 1


def test_more_adapters_at_once_than_the_cache_holds_all_get_their_own_answers(served):
    names = RUNTIME * 8

    with ThreadPoolExecutor(16) as pool:
        answers = pool.map(lambda name: served.server.generate(name, PROMPT, tiny.TOKENS), names)

    texts = {name: served.text(name) for name in RUNTIME}
    assert len(set(texts.values())) == len(RUNTIME)
    assert [each["text_output"] for each in answers] == [texts[name] for name in names]


def endless(served, name):
    """A request that would run to the engine's limit."""
    return next(
        text_request(prompt, 400, stream=True, adapter=name)
        for prompt in (f"{PROMPT} {number}" for number in range(100))
        if served.server.generate(name, prompt, 400)["finish_reason"] == "length"
    )


@both_backends
def test_a_call_through_the_router_is_overtaken_by_others_and_can_be_cancelled(served, name):
    request, server = endless(served, name), served.server
    before = server.log().count("cancelled request")

    with slow_engines(served.repository):
        with closing(server.stream(ROUTER, request)) as long:
            next(long)
            short = server.generate(ROUTER, PROMPT, 2, adapter=name)
        eventually(lambda: server.log().count("cancelled request") == before + 1, seconds=20)

    assert short["text_output"] == served.text(name, tokens=2)


def test_closing_an_http_stream_to_the_router_cancels_it(served):
    body = {name: value.item() for name, value in endless(served, "red").items()}
    url = f"http://{served.server.http}/v2/models/{ROUTER}/generate_stream"
    before = served.server.log().count("cancelled request")

    with slow_engines(served.repository):
        with closing(urllib3.request("POST", url, json=body, preload_content=False)) as response:
            next(response.read_chunked())
        eventually(lambda: served.server.log().count("cancelled request") == before + 1, seconds=20)


def test_more_streams_than_triton_has_threads_start_end_and_are_cancelled_at_once(served):
    texts, server = {name: served.text(name) for name in (*RUNTIME, "later")}, served.server

    def call(number):
        name = list(texts)[number // 7 % len(texts)]
        request = text_request(PROMPT, tiny.TOKENS, stream=True, adapter=name)
        with closing(server.stream(ROUTER, request)) as pieces:
            wanted = [next(pieces)] if number % 3 else list(pieces)
        text = b"".join(each["text_output"].item() for each in wanted).decode()
        assert texts[name].startswith(text) if number % 3 else text == texts[name]

    with ThreadPoolExecutor(64) as pool:
        list(pool.map(call, range(150 * SOAK)))


@both_backends
def test_a_stop_word_ends_the_text_before_it(served, name):
    text = served.text(name)
    word = " ".join(text.split()[3:5])[:-1]

    answer = served.server.generate(name, PROMPT, tiny.TOKENS, stop_words=["zzz", word])

    assert (answer["text_output"], answer["finish_reason"]) == (text.partition(word)[0], "stop")


@both_backends
def test_a_temperature_samples_and_a_seed_repeats(served, name):
    def text(**more):
        return served.server.generate(name, PROMPT, tiny.TOKENS, **more)["text_output"]

    assert len({text(temperature=50) for _ in range(4)}) > 1
    assert text(temperature=50, seed=7) == text(temperature=50, seed=7)
    assert text(temperature=0, top_p=0.9) == served.text(name)


@pytest.mark.parametrize(
    ("model", "more", "cause"),
    [
        ("red", {"max_tokens": 0}, "max_tokens is 0"),
        ("red", {"top_p": 2}, "top_p is 2"),
        ("red", {"prompt": "", "add_special_tokens": False}, "empty"),
        ("red", {"stop_words": ["a"] * 17}, "at most 16 stop_words"),
        ("later", {"repetition_penalty": 1.2}, "llmapi has no"),
        (ROUTER, {}, "the input `adapter`"),
        (ROUTER, {"adapter": "../red"}, "the input `adapter`"),
        (ROUTER, {"adapter": "absent"}, "absent is no language model"),
        (ROUTER, {"adapter": ROUTER}, "is no language model"),
        (ROUTER, {"route_0a": 1}, "no revision a"),
    ],
)
def test_a_bad_request_is_told_why(served, model, more, cause):
    with pytest.raises(RuntimeError, match=cause):
        served.server.generate(model, **{"prompt": PROMPT, "max_tokens": 2} | more)


@both_backends
@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"stop": "fox"}, "Unknown field: stop. Did you mean stop_words"),
        ({"temprature": 0.5}, "Unknown field: temprature. Did you mean temperature"),
        ({"max_new_tokens": 9}, "Unknown field: max_new_tokens. Did you mean max_tokens"),
        ({"parameters": {"n": 2, "echo": True}}, "Unknown fields: echo, n. The fields are "),
        ({"bad_words": "fox"}, "Unknown field: bad_words"),
        ({"timeout": 5}, "Unknown field: timeout"),
        # Triton itself refuses what is no single value.
        ({"stop": ["fox"]}, "parameter 'stop' has invalid type"),
    ],
)
def test_an_unknown_field_is_refused(served, name, more, cause):
    with pytest.raises(RuntimeError, match=cause):
        served.server.generate(name, PROMPT, 2, **more)
    with pytest.raises(RuntimeError, match=cause):
        served.server.generate(ROUTER, PROMPT, 2, adapter=name, **more)


def test_an_unknown_field_is_refused_in_a_stream_too(served):
    url = f"http://{served.server.http}/v2/models/red/generate_stream"
    body = {"text_input": PROMPT, "max_tokens": 2, "stream": True, "stop": "fox"}

    answer = urllib3.request("POST", url, json=body, timeout=60).data.decode()

    assert "Unknown field: stop" in answer
    assert "text_output" not in answer


@pytest.mark.parametrize(
    "more",
    [
        {"id": "42"},
        {"bad_words": "", "stop_words": ""},
        {"exclude_input_in_output": True},
        {"parameters": {"stream": False, "temperature": 0}},
    ],
)
def test_what_nvidias_examples_send_is_taken(served, more):
    answer = served.server.generate("red", PROMPT, 2, **more)

    assert answer["text_output"] == served.text("red", tokens=2)


def test_a_header_that_triton_forwards_is_no_unknown_field(served):
    inputs = [as_input(name, value) for name, value in text_request(PROMPT, 2).items()]
    results, client = SimpleQueue(), served.server.client
    client.start_stream(
        lambda result, error: results.put((result, error)), headers={"x-tenant": "a"}
    )
    try:
        client.async_stream_infer("red", inputs, priority=1, timeout=10**8)
        result, error = results.get(timeout=60)
    finally:
        client.stop_stream()

    assert error is None
    assert result.as_numpy("text_output").item().decode() == served.text("red", tokens=2)


@both_backends
@pytest.mark.parametrize("prompt", [" fox" * 500, "x" * 10**6], ids=["words", "megabyte"])
def test_a_prompt_that_is_too_long_is_told_the_limit(served, name, prompt):
    with pytest.raises(RuntimeError, match=r"at most 499\b.*maxSequenceLength"):
        served.server.generate(name, prompt, 1)


@both_backends
def test_an_answer_ends_where_the_sequence_is_full(served, name):
    prompt = " fox" * 200
    room = 500 - len(served.tokenizer.encode(prompt).ids)

    full, beyond = (served.server.generate(name, prompt, count) for count in (room, 10_000))

    assert full["text_output"] == beyond["text_output"] != ""


def test_a_prompt_that_is_not_utf_8_is_refused(served):
    request = {**text_request("", 2), "text_input": np.array([[b"\xff"]], np.object_)}

    with pytest.raises(Exception, match="must be UTF-8"):
        list(served.server.stream("red", request))


def test_loading_a_front_does_not_reload_the_router(served):
    served.server.generate("red", PROMPT, 1)

    served.server.client.load_model("white")

    assert served.server.log().count(f"successfully loaded '{ROUTER}'") == 1
