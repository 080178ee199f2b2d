"""These need sentence-transformers, and the model hub on first use."""

import itertools
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection

import numpy as np
import pytest

from chankit import go
from tests.support import PATIENCE, ROOT

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]

WHO = ["A cat", "The old engineer", "Élodie", "Nobody in the whole of the crowded harbour town"]
WHAT = ["sleeps", "bakes bread", "repairs a bicycle", "explains why the tides follow the moon"]
WHEN = [".", " at dawn.", " every Tuesday.", ", and has done so for years and years" * 5]
TEXTS = [f"{who} {what}{when}" for who, what, when in itertools.product(WHO, WHAT, WHEN)]


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("sentence_transformers")
    import embedding_server

    return embedding_server


@pytest.fixture(scope="module")
def model(example):
    return example.SentenceTransformer(example.MODEL)


def post(port, text):
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("POST", "/", text if isinstance(text, bytes) else text.encode())
        response = connection.getresponse()
        return response.status, json.load(response)


@contextmanager
def serving(example, model, **options):
    with example.open_server(model, **options) as server:
        go(server.serve_forever, poll_interval=0.01)
        try:
            yield partial(post, server.server_port)
        finally:
            server.shutdown()


def test_batched_embeddings_are_those_of_single_calls(example, model):
    with serving(example, model, wait=3600) as ask, ThreadPoolExecutor(len(TEXTS)) as clients:
        answers = list(clients.map(ask, TEXTS))
    assert {(status, answer["batch_size"]) for status, answer in answers} == {(200, 32)}
    batched = np.array([answer["embedding"] for _, answer in answers])
    single = np.array([model.encode(text) for text in TEXTS])
    np.testing.assert_allclose(batched, single, atol=1e-5)
    assert (batched @ single.T).argmax(1).tolist() == list(range(len(TEXTS)))


@pytest.mark.parametrize(("body", "words"), [(b"", "Content-Length"), (b"\xff", "decode")])
def test_a_bad_request_is_told_why(example, model, body, words):
    with serving(example, model) as ask:
        status, answer = ask(body)
    assert (status, words in answer["error"]) == (400, True)


def test_the_program_tells_like_from_unlike_and_stops_on_ctrl_c(model):
    command = [sys.executable, ROOT / "examples" / "embedding_server.py", "--port", "0"]
    texts = ["A cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose."]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stdout if line.startswith("Serving"))
            port = int(address.rsplit(":", 1)[1])
            cat, kitten, rates = (np.array(post(port, text)[1]["embedding"]) for text in texts)
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
    assert cat @ kitten > 0.5 > 0.2 > cat @ rates
