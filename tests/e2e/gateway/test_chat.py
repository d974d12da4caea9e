"""Chat and completions through the gateway, on real Triton with TensorRT-LLM's stand-in."""

from functools import partial

import openai
import pytest

from tests.e2e.cluster import eventually, message, reason, triton_at
from tests.gateway.chats import MESSAGES, OTHER_TEMPLATE, Chats, chat
from tests.gateway.clients import calling, client_of, metric
from tests.llm import tiny
from tests.llm.server import slow_engines
from triton_lora.sandbox.session import has_settled

ENGINE = {"backend": "tensorrt-llm", "precision": "bf16", "lora": {"maxRank": 4}}


@pytest.fixture(scope="module")
def served(sandbox):
    chats = Chats(sandbox, "chats", engine=ENGINE)
    version = chats.train()
    yield chats, version, chats.serve("talk", version), client_of(sandbox.state)
    sandbox.kubectl("delete", "lora/talk", "basemodel/chats")


def test_a_chat_is_answered_as_peft_answers_it_whole_and_streamed(served):
    _, version, revision, client = served
    asked = {"model": "talk", "messages": MESSAGES, "max_tokens": tiny.TOKENS, "temperature": 0}

    raw = client.chat.completions.with_raw_response.create(**asked, n=1, tools=[], stop=None)
    whole = raw.parse()
    *chunks, last = client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    )

    assert whole.choices[0].message.content == version.text
    assert "".join(each.choices[0].delta.content for each in chunks) == version.text
    assert (len(chunks), chunks[0].choices[0].delta.role) > (5, "")
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (
            version.prompt_tokens,
            tiny.TOKENS,
        )
    assert whole.revision == whole.system_fingerprint == revision
    assert raw.headers["Triton-Lora-Revision"] == revision


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_before_a_stop_sequence(served, stream):
    _, version, _, client = served
    stop = version.text[15:22]

    _, text = chat(client, "talk", stream, stop=stop)

    assert text == version.text.partition(stop)[0]


def test_each_prompt_of_a_completion_gets_its_choice_and_its_end_token_counts(served):
    chats, version, _, client = served
    prompts, reference = (
        [*tiny.PROMPTS, tiny.ENDING_PROMPT],
        tiny.Reference(chats.base, version.folder),
    )
    expected = [reference.answer(each) for each in prompts]

    answer = client.completions.create(
        model="talk", prompt=prompts, max_tokens=tiny.TOKENS, temperature=0
    )

    assert [(e.index, e.text) for e in answer.choices] == list(enumerate(e.text for e in expected))
    assert answer.choices[-1].finish_reason == "stop"
    assert answer.usage.completion_tokens == sum(len(each.log_probs) for each in expected)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_is_too_long_is_the_clients_error(served, stream):
    messages = [{"role": "user", "content": "fox " * 600}]
    with pytest.raises(openai.BadRequestError, match="may have at most 511"):
        chat(served[-1], "talk", stream, messages)


def test_a_client_that_leaves_stops_the_engine_and_is_no_failure(served, sandbox):
    client = served[-1]

    def counts():
        found = []
        for host in sandbox.hosts():
            with triton_at(host) as triton:
                models = triton.get_inference_statistics().model_stats
            found += [each.inference_stats for each in models if each.name.startswith("talk--")]
        return sum(each.success.count for each in found), sum(each.fail.count for each in found)

    (succeeded, failed), stopped = counts(), sandbox.triton_logs().count("cancelled request")
    # The penalty keeps it from the end token, which it has not given yet.
    asked = {
        "messages": MESSAGES,
        "temperature": 0,
        "presence_penalty": -2,
        "frequency_penalty": -2,
    }
    with slow_engines(*sandbox.state.data.glob("pods/*/repository")):
        with client.chat.completions.create(model="talk", stream=True, **asked) as chunks:
            next(chunks)
        eventually(lambda: sandbox.triton_logs().count("cancelled request") > stopped)

    eventually(lambda: counts() == (succeeded + 1, failed))
    assert metric(sandbox.state, "requests_total", adapter="talk", code="499") == 1


def test_the_template_and_the_weights_of_an_answer_are_of_the_revision_that_it_names(served):
    chats, first, old, client = served
    second = chats.train(OTHER_TEMPLATE)

    with calling(partial(chat, client, "talk"), partial(chat, client, "talk", True)) as calls:
        calls.await_more((old, first.text))
        new = chats.serve("talk", second)
        calls.await_more((new, second.text))
        assert chats.serve("talk", first) == old
        calls.await_more((old, first.text))

    assert calls.failures == []
    assert set(calls.answers) == {(old, first.text), (new, second.text)}


@pytest.mark.release
def test_a_canary_whose_template_fails_is_rolled_back(served, sandbox):
    chats, first, old, client = served
    broken = chats.train("{{ messages[0].content + 1 }}", is_sound=False)
    steps = [{"replicas": 1}, {"analysis": {"duration": "60s", "minRequests": 10}}]

    with calling(partial(chat, client, "talk")) as calls:
        chats.apply("talk", broken, rollout={"steps": steps})
        adapter = sandbox.until("lora/talk", has_settled)

    assert reason(adapter) == "AnalysisFailed", message(adapter)
    assert all("chat template fails" in str(each) for each in calls.failures)
    eventually(lambda: sandbox.kubectl.get("lora/talk")["status"]["pods"] == "2/2")
    assert {chat(client, "talk") for _ in range(10)} == {(old, first.text)}
