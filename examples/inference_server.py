"""Serve the digits model on loopback, running it on batches of requests.

    python examples/inference_server.py [--port 8000]
    python -c "print([0, 0, 0, 1, 1, 0, 0, 0] * 8)" | curl -d @- http://127.0.0.1:8000

A request is a JSON list of 64 pixels, from 0 to 1. A `Batcher` puts it in a batch, and gives it
its own answer. Once the queue is full, requests are refused with 503 at once. Ctrl-C or SIGTERM
stops the server, after it has answered all that it had taken in.
"""

import argparse
import json
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import digits
import numpy as np

from chankit import Batcher, Channel, Group, Receiver, go, select

BATCH_SIZE = 32
DEADLINE_SECONDS = 0.005
QUEUE_SIZE = 128
PATIENCE_SECONDS = 10  # For a client's next bytes, and for the model's answer.
LONGEST_BODY = 8192

Model = Callable[[np.ndarray], np.ndarray]
Reader = Batcher[np.ndarray, dict[str, int]]


def answer(model: Model, images: list[np.ndarray]) -> list[dict[str, int]]:
    return [{"digit": int(digit), "batch_size": len(images)} for digit in model(np.stack(images))]


def ask(batcher: Reader, image: np.ndarray) -> tuple[HTTPStatus, dict[str, Any]]:
    try:
        reply = batcher.submit(image, timeout=0)
    except TimeoutError:
        return HTTPStatus.SERVICE_UNAVAILABLE, {"error": "overloaded; try again"}
    try:
        failure = reply.exception(timeout=PATIENCE_SECONDS)
    except TimeoutError:
        reply.cancel()
        return HTTPStatus.GATEWAY_TIMEOUT, {"error": "the model took too long"}
    if failure is not None:
        return HTTPStatus.INTERNAL_SERVER_ERROR, {"error": f"the model failed: {failure!r}"}
    return HTTPStatus.OK, reply.result()


def parse(body: bytes) -> np.ndarray:
    """Check each image before it joins a batch, where a bad one would fail the rest."""
    pixels = json.loads(body)
    if not isinstance(pixels, list) or len(pixels) != digits.PIXELS:
        raise ValueError(f"the body must be a list of {digits.PIXELS} pixels")
    for pixel in pixels:
        if type(pixel) not in (int, float) or not 0 <= pixel <= 1:
            raise ValueError(f"a pixel must be a number from 0 to 1, not {pixel!r}")
    return np.array(pixels, np.float32)


class Handler(BaseHTTPRequestHandler):
    timeout = PATIENCE_SECONDS

    def __init__(self, batcher: Reader, *connection: Any) -> None:
        self.batcher = batcher
        with suppress(ConnectionError):  # A client that hangs up ends only its own request.
            super().__init__(*connection)

    def do_POST(self) -> None:
        try:
            length = int(self.headers.get("Content-Length", 0))
            if not 0 < length <= LONGEST_BODY:
                raise ValueError(f"Content-Length must be from 1 to {LONGEST_BODY}")
            image = parse(self.rfile.read(length))
        except (ValueError, RecursionError) as error:
            self.respond(HTTPStatus.BAD_REQUEST, {"error": str(error)})
        else:
            self.respond(*ask(self.batcher, image))

    def respond(self, status: HTTPStatus, content: dict[str, Any]) -> None:
        body = json.dumps(content).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, *details: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    daemon_threads = False  # So that closing it waits for the answers under way.
    request_queue_size = QUEUE_SIZE


def serve(
    model: Model,
    stop: Receiver[None],
    announce: Callable[[int], object],
    port: int = 0,
    batch_size: int = BATCH_SIZE,
    deadline: float = DEADLINE_SECONDS,
    queue_size: int = QUEUE_SIZE,
) -> None:
    """Serve until `stop` is closed. The port, a free one if `port` is 0, goes to `announce`."""
    batcher = Batcher(partial(answer, model), batch_size, timeout=deadline, capacity=queue_size)
    server = Server(("127.0.0.1", port), partial(Handler, batcher))
    # Read from right to left, this is the order of the shutdown.
    with Group() as group, batcher, server:
        group.go(server.serve_forever, poll_interval=0.05)
        try:
            announce(server.server_port)
            select(stop)
        finally:
            server.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve the digits model on loopback.")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    port = parser.parse_args().port
    if not 0 <= port < 1 << 16:
        parser.error("--port must be from 0 to 65535")

    print("Training the model...", flush=True)
    weights, _ = digits.train()
    with digits.classifier(weights) as model:
        model(np.zeros((1, digits.PIXELS), np.float32))  # No request should wait for the compiler.
        # A handler may interrupt the select, which then holds `stop`. So another task closes it.
        stop = Channel[None]()
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, lambda *_: go(stop.close))
        serve(model, stop, lambda at: print(f"Serving http://127.0.0.1:{at}", flush=True), port)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        sys.exit(f"error: {error}")
