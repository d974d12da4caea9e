"""The gateway as its clients see it, through the unmodified `openai` package."""

import threading
from collections import Counter
from contextlib import contextmanager

import openai
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.cluster import eventually


def client_of(state):
    variables = state.environment()
    given = {"base_url": variables["OPENAI_BASE_URL"], "api_key": variables["OPENAI_API_KEY"]}
    return openai.OpenAI(**given, max_retries=0, timeout=120)


def post(client, path, **body):
    return client.post(path, body=body, cast_to=object)


def metric(state, name, **labels):
    text = urllib3.request("GET", f"http://{state.host}:9090/metrics").data.decode()
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    named = (each for each in samples if each.name == f"triton_lora_gateway_{name}")
    return sum(each.value for each in named if labels.items() <= each.labels.items())


class Calls:
    """What several threads got from calling without a pause, and never retrying."""

    def __init__(self):
        self.answers, self.failures, self._lock = Counter(), [], threading.Lock()

    def add(self, call):
        try:
            answer = call()
        except (openai.OpenAIError, AssertionError) as error:
            self.failures.append(error)
        else:
            with self._lock:
                self.answers[answer] += 1

    def await_more(self, answer, count=5):
        goal = self.answers[answer] + count
        eventually(lambda: self.answers[answer] >= goal or self.failures)
        assert not self.failures, self.failures[:5]


@contextmanager
def calling(*calls, pause=0.02):
    found, stop = Calls(), threading.Event()

    def repeat(call):
        while not stop.wait(pause):
            found.add(call)

    threads = [threading.Thread(target=repeat, args=[each], daemon=True) for each in calls]
    for thread in threads:
        thread.start()
    try:
        yield found
    finally:
        stop.set()
        for thread in threads:
            thread.join()
