"""The examples of a language model, on a real daemon and gateway, through evictions."""

import itertools
import os
import re
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from supervisor.files.job import load_job
from tests.support.deployment import Deployment
from tests.support.llama import (
    ENGINE,
    REPEATABLE,
    Question,
    Uninterrupted,
    llama_server,
    stream_with_openai,
)
from tests.support.recipes import EXAMPLES, PATH
from tests.support.waiting import wait_for

pytestmark = [
    pytest.mark.engine,
    pytest.mark.timeout(2400),
    # OpenAI is retiring text completions, which the engines keep.
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

QUESTIONS = [
    Question("Tell me about the sea.", chat=True, max_tokens=40),
    Question("The history of the lighthouse begins", chat=False, max_tokens=32),
    Question("List the planets, one a line.", chat=True, max_tokens=36),
    Question("def fibonacci(n):", chat=False, max_tokens=44),
    Question("Write a Python function that adds two numbers.", chat=True, max_tokens=40),
    Question("Il était une fois à Besançon", chat=False, max_tokens=36),
    Question("In one sentence, what is a glacier?", chat=True, max_tokens=60),
]
CLIENTS = 4
# None; too short to finish a generation in; and long enough for a replacement to boot.
NOTICES = ["0s", "1s", "0s", "2m"] * 5


@pytest.fixture
def deployment(tmp_path):
    with Deployment(tmp_path, env=PATH) as deployment:
        yield deployment


def serve(deployment):
    """Submits the example, and returns its endpoint and a token."""
    job = load_job(EXAMPLES / "language-model/job.yaml", {"ENGINE": str(ENGINE), **REPEATABLE})
    # Spares would only take the CPU from the replicas that are being evicted.
    fields = job.model_dump(mode="json")
    deployment.submit(**fields | {"service": fields["service"] | {"availability": "1%"}})
    token = deployment.ctl("tokens", "add", "smol", "test").stdout.strip()
    return wait_for_replicas(deployment)["endpoint"], token


def wait_for_replicas(deployment):
    def is_whole(status):
        return status["replicas_ready"] == status["machine_count"] == len(machines(deployment)) == 2

    return deployment.wait_until("smol", is_whole, "two replicas were ready", 300)


def machines(deployment):
    return {machine.instance for machine in deployment.local_machines()}


def evict(deployment, notice):
    before = machines(deployment)
    deployment.ctl("evict", "smol", "--notice", notice)
    wait_for(lambda: before - machines(deployment), "the evicted machine to go", 300)


@contextmanager
def streaming(endpoint, token, questions):
    """Clients ask without pause. Yields the list of answers, once each client has had text."""
    answers, stop = [], threading.Event()
    have_text = [threading.Event() for _ in range(CLIENTS)]

    def keep_asking(has_text):
        try:
            while not stop.is_set():
                question = next(questions)
                answer = stream_with_openai(endpoint, token, question, has_text.set)
                answers.append((question, *answer))
        finally:
            has_text.set()

    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(keep_asking, has_text) for has_text in have_text]
        try:
            for has_text in have_text:
                has_text.wait()
            yield answers
        finally:
            stop.set()
    for client in clients:
        client.result()


def test_no_stream_fails_or_changes_through_twenty_evictions(deployment):
    endpoint, token = serve(deployment)
    questions, answers, continued = itertools.cycle(QUESTIONS), [], Counter()
    for notice in NOTICES:
        with streaming(endpoint, token, questions) as during:
            evict(deployment, notice)
        answers += during
        cuts = [cuts for _, _, cuts in during if cuts]
        continued[notice] += len(cuts)
        print(f"notice {notice}: {len(during)} streams, continued after {cuts} tokens", flush=True)
        wait_for_replicas(deployment)
    launched = len(deployment.local_machines(gone=True))
    deployment.ctl("cancel", "smol")

    with llama_server() as (_, url):
        expected = {question: Uninterrupted(url, question) for question in QUESTIONS}
        verdicts = Counter(
            ("continued" if cuts else "uncut", expected[question].compare(completion, cuts))
            for question, completion, cuts in answers
        )
    print(f"{len(answers)} streams on {launched} machines; continued, by notice: {dict(continued)}")
    for (kind, verdict), count in sorted(verdicts.items()):
        print(f"{count} {kind}: {verdict}")
    assert launched >= 2 + len(NOTICES)
    assert continued["0s"] >= 5
    assert continued["2m"] == 0, "with time to drain, nothing is cut off"
    assert verdicts["continued", "equal"] > continued.total() / 2


def test_the_manual_s_client_gets_an_answer(deployment):
    endpoint, token = serve(deployment)
    env = os.environ | {"OPENAI_BASE_URL": endpoint + "v1", "OPENAI_API_KEY": token}
    command = [sys.executable, EXAMPLES / "language-model/ask.py", "Say hello."]
    printed = subprocess.check_output(command, env=env, text=True, timeout=300)
    assert re.fullmatch(r"(?s).+\n\[[1-9]\d* tokens\]\n", printed)


def test_a_trainer_gets_every_rollout_though_a_replica_is_evicted(deployment):
    endpoint, token = serve(deployment)
    job = load_job(EXAMPLES / "rollouts/job.yaml", {"ENDPOINT": endpoint, "STEPS": "6"})
    fields = job.model_dump(mode="json")
    models = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    fields["envs"] |= {"HF_HOME": models, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    trainer = deployment.submit({"ENDPOINT_TOKEN": token}, **fields)

    deployment.wait_until(trainer, lambda status: status["metrics"], "its first step", 600)
    evict(deployment, "0s")
    assert deployment.status(trainer)["metrics"]["step"] < 6
    status = deployment.wait_ended(trainer, timeout_s=600)

    print(deployment.logs(trainer))
    assert [attempt["market"] for attempt in status["attempts"]] == ["on-demand"]
    assert deployment.logs(trainer).count("the best of 4") == status["metrics"]["step"] == 6
    deployment.ctl("pull", trainer, deployment.folder / "adapter")
    assert (deployment.folder / "adapter/adapter_model.safetensors").exists()
