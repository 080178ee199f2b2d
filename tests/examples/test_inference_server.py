import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import islice

import digits
import inference_server
import numpy as np
import pytest
from hypothesis import given

from chankit import Batcher, Channel, Group, go
from chankit.testing import schedules
from tests.support import PATIENCE, ROOT, until

NEVER = 3600


def image(number):
    return [number / 100] * 64


def echo(images):
    """A model that tells which `image` it was given."""
    return np.rint(images[:, 0] * 100)


class HeldModel:
    def __init__(self):
        self.busy, self.released = threading.Event(), threading.Event()

    def __call__(self, images):
        self.busy.set()
        self.released.wait(PATIENCE)
        return echo(images)


def post(port, pixels):
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("POST", "/", pixels if isinstance(pixels, bytes) else json.dumps(pixels))
        response = connection.getresponse()
        return response.status, json.load(response)


@contextmanager
def serving(model, stop=None, **options):
    stop, ports = stop or Channel(), Channel(1)
    server = go(inference_server.serve, model, stop, ports.send, **options)
    try:
        yield ports.recv(timeout=PATIENCE)
    finally:
        stop.close()
        server.result()


def test_full_batches_leave_at_once_and_each_request_gets_its_own_answer():
    with serving(echo, batch_size=4, deadline=NEVER) as port, ThreadPoolExecutor(24) as clients:
        answers = list(clients.map(partial(post, port), map(image, range(24))))
    assert answers == [(200, {"digit": number, "batch_size": 4}) for number in range(24)]


def test_a_short_batch_leaves_at_its_deadline():
    with serving(echo) as port:
        assert post(port, image(7)) == (200, {"digit": 7, "batch_size": 1})


def test_overload_is_refused_at_once_and_what_was_taken_in_is_answered():
    model, most_taken = HeldModel(), 2 + 3  # The model's batch, and the queue.
    with serving(model, batch_size=2, queue_size=3) as port, ThreadPoolExecutor(30) as clients:
        asked = [clients.submit(post, port, image(number)) for number in range(30)]
        first = [each.result()[0] for each in islice(as_completed(asked), 30 - most_taken)]
        model.released.set()
        answered = {n: each.result()[1] for n, each in enumerate(asked) if each.result()[0] == 200}
        assert post(port, image(1))[0] == 200
    assert set(first) == {503}
    assert {each.result()[0] for each in asked} == {200, 503}
    assert all(answer["digit"] == number for number, answer in answered.items())


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "Content-Length"),
        (b"\xff not json", "decode"),
        (b"[" * 8000, ""),
        ({"pixels": 1}, "list of 64"),
        ([0] * 63, "list of 64"),
        ([16] * 64, "not 16"),
        ([float("nan")] * 64, "not nan"),
        (["0"] * 64, "not '0'"),
    ],
    ids=range(8),
)
def test_a_bad_request_is_told_why_and_never_reaches_the_model(body, words):
    batches = []
    with serving(batches.append) as port:
        status, content = post(port, body)
    assert (status, batches) == (400, [])
    assert words in content["error"]


def test_a_failure_of_the_model_fails_only_its_batch():
    def model(images):
        return echo(images) if images.any() else 1 / 0

    with serving(model) as port:
        status, content = post(port, image(0))
        assert (status, "ZeroDivisionError" in content["error"]) == (500, True)
        assert post(port, image(1))[0] == 200


def test_a_client_that_hangs_up_holds_up_nobody(capfd):
    model = HeldModel()
    with serving(model) as port:
        with closing(HTTPConnection("127.0.0.1", port)) as impatient:
            impatient.request("POST", "/", json.dumps(image(1)))
            model.busy.wait()
        model.released.set()
        assert post(port, image(2))[1]["digit"] == 2
    assert capfd.readouterr().err == ""


def test_stopping_answers_what_was_taken_in():
    def refused():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port))

    model, stop = HeldModel(), Channel()
    with serving(model, stop) as port:
        asked = go(post, port, image(3))
        model.busy.wait()
        stop.close()
        until(refused)
        model.released.set()
        assert asked.result()[1]["digit"] == 3


@given(schedules(eager_timers=False))
def test_under_any_schedule_each_request_is_answered_rightly_or_refused(schedule):
    def main():
        batcher = Batcher(partial(inference_server.answer, echo), 2, timeout=0.005, capacity=1)
        with batcher, Group() as clients:
            images = np.array([image(number) for number in range(4)])
            asked = [clients.go(inference_server.ask, batcher, each) for each in images]
        return [each.result() for each in asked]

    answers = schedule.run(main)
    assert any(status == 200 for status, _ in answers)
    for number, (status, content) in enumerate(answers):
        assert status == 503 or content["digit"] == number


def test_the_program_reads_held_out_digits_and_stops_on_a_signal():
    command = [sys.executable, ROOT / "examples" / "inference_server.py", "--port", "0"]
    _, (images, labels) = digits.load()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = next(line for line in process.stdout if line.startswith("Serving"))
            with ThreadPoolExecutor(16) as clients:
                port = int(address.rsplit(":", 1)[1])
                answers = [each[1] for each in clients.map(partial(post, port), images.tolist())]
            process.send_signal(signal.SIGINT)
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
    assert np.mean([answer["digit"] for answer in answers] == labels) > 0.93
    assert max(answer["batch_size"] for answer in answers) > 1
