"""The real server, in a process of its own, with real clients on loopback."""

import http.client
import json
import re
import selectors
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, contextmanager

import price_stream
import psutil

from chankit import Broadcast, TimedOut, readable, select
from tests.support import PATIENCE, ROOT

GOODBYE = b"event: goodbye\ndata: the server is stopping\n\n"

COUNTED = """
def source():
    sent = 0
    try:
        for prices in price_stream.market():
            yield prices
            sent += 1
    finally:
        print(sent)
"""
CRASHING = """
def source():
    yield {"S0": 7}
    input()
    raise OSError("the market is gone")
"""


@contextmanager
def running(source):
    program = f"import price_stream\n{source}\nprice_stream.main(source())"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, cwd=ROOT / "examples", text=True, **pipes) as server:
        try:
            yield server, int(server.stdout.readline().rpartition(":")[2])
        finally:
            server.kill()


def subscribe(port, buffer=None):
    client = socket.socket()
    if buffer:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    client.settimeout(PATIENCE)
    client.connect(("127.0.0.1", port))
    client.sendall(b"GET /events HTTP/1.1\r\nHost: localhost\r\n\r\n")
    return client


def get(port, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()


def body_of(response):
    """The body of a whole chunked response, in which no event has a carriage return."""
    head, _, chunks = bytes(response).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200") and b"text/event-stream" in head
    assert chunks.endswith(b"\r\n0\r\n\r\n")
    return b"".join(chunks.split(b"\r\n")[1::2])


class Audience:
    def __init__(self, clients):
        self.heard = {client: bytearray() for client in clients}
        self.selector = selectors.DefaultSelector()
        for client in clients:
            self.selector.register(client, selectors.EVENT_READ)

    def read_until(self, condition):
        give_up = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < give_up, "the awaited state never came"
            for key, _ in self.selector.select(0.05):
                self.heard[key.fileobj] += (data := key.fileobj.recv(1 << 16))
                if not data:
                    self.selector.unregister(key.fileobj)

    def is_gone(self):
        return not self.selector.get_map()

    def close(self):
        self.selector.close()


def test_300_clients_lose_nothing_beside_stuck_ones_and_get_a_goodbye():
    with running(COUNTED) as (server, port), ExitStack() as stack:
        clients = [stack.enter_context(subscribe(port)) for _ in range(300)]
        audience = stack.enter_context(closing(Audience(clients)))
        audience.read_until(lambda: all(b"id: " in each for each in audience.heard.values()))

        def add_a_stuck_client():
            client = stack.enter_context(subscribe(port, buffer=1024))
            audience.read_until(lambda: select(readable(client), timeout=0) != TimedOut())
            return client

        process = psutil.Process(server.pid)
        descriptors, cut_off = process.num_fds(), add_a_stuck_client()
        audience.read_until(lambda: process.num_fds() == descriptors)

        stuck_at_the_end, watched = add_a_stuck_client(), audience.heard[clients[0]]
        more_than_the_system_buffers = len(watched) + 60_000
        audience.read_until(lambda: len(watched) > more_than_the_system_buffers)

        server.send_signal(signal.SIGTERM)
        signalled = time.monotonic()
        audience.read_until(lambda: audience.is_gone() and server.poll() is not None)
        assert time.monotonic() - signalled < 2
        sent, last_line = server.stdout.read().split()
        assert (server.returncode, last_line) == (0, "stopped")
        for client in cut_off, stuck_at_the_end:
            with client.makefile("rb") as rest:
                assert GOODBYE not in rest.read()

    bodies = [body_of(each) for each in audience.heard.values()]
    longest = max(bodies, key=len)
    numbers = [int(each) for each in re.findall(rb"^id: (\d+)$", longest, re.MULTILINE)]
    assert numbers == list(range(numbers[0], int(sent)))
    assert len(json.loads(longest.split(b"\n")[1].removeprefix(b"data: "))) == 100
    assert longest.endswith(GOODBYE)
    for body in bodies:
        assert body.startswith(b"id: ") and longest.endswith(body)


def test_a_404_stays_a_404_and_a_crash_of_the_publisher_stops_the_server():
    with running(CRASHING) as (server, port), subscribe(port) as client:
        assert get(port, "/prices/S0") == (200, b"7")
        assert get(port, "/prices/S1")[0] == 404
        with closing(Audience([client])) as audience:
            audience.read_until(lambda: b"id: 0" in audience.heard[client])
            print(file=server.stdin, flush=True)
            audience.read_until(audience.is_gone)
        assert body_of(audience.heard[client]).endswith(b"data: the publisher failed\n\n")
        assert server.wait(PATIENCE) == 1
        assert "OSError: the market is gone" in server.stderr.read()


async def test_a_client_that_reads_too_slowly_is_told_after_its_backlog():
    updates, update = Broadcast(replay=1), price_stream.Update({}, b".")
    updates.send(update)
    events = price_stream.events(updates)
    assert await anext(events) == b"."
    updates.send_many([update] * (price_stream.BACKLOG + 1), timeout=0)
    assert updates.subscribers == 0
    assert [each async for each in events] == [
        b"." * price_stream.BACKLOG,
        b"event: error\ndata: you fell too far behind\n\n",
    ]
