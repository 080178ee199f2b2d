"""Serve sentence embeddings on loopback, running the model on batches of requests.

    pip install sentence-transformers
    python examples/embedding_server.py [--port 8000] [--model NAME_OR_FOLDER]
    curl -d "A cat sits on the mat." http://127.0.0.1:8000

The default model (91 MB) is fetched on first use. A request is a text in UTF-8, and its answer has
384 numbers. Each connection has a thread that makes one plain call, and the `Batcher` gathers those
that come while the model works. Ctrl-C stops the server, after it has answered what it took in.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from sentence_transformers import SentenceTransformer

from chankit import Batcher

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZE = 32
QUEUE_SIZE = 256
PATIENCE_SECONDS = 30  # For a client's next bytes, and for the model's answer.
LONGEST_BODY = 1 << 16

Answer = dict[str, Any]


def embed(model: SentenceTransformer, texts: list[str]) -> list[Answer]:
    vectors = model.encode(texts, batch_size=len(texts), show_progress_bar=False)
    return [{"embedding": vector.tolist(), "batch_size": len(texts)} for vector in vectors]


class Handler(BaseHTTPRequestHandler):
    timeout = PATIENCE_SECONDS

    def __init__(self, batcher: Batcher[str, Answer], *connection: Any) -> None:
        self.batcher = batcher
        with suppress(ConnectionError):  # A client that hangs up ends only its own request.
            super().__init__(*connection)

    def do_POST(self) -> None:
        status, answer = self.answer()
        body = json.dumps(answer).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def answer(self) -> tuple[HTTPStatus, Answer]:
        try:
            length = int(self.headers.get("Content-Length", 0))
            if not 0 < length <= LONGEST_BODY:
                raise ValueError(f"Content-Length must be from 1 to {LONGEST_BODY}")
            text = self.rfile.read(length).decode()
        except ValueError as error:
            return HTTPStatus.BAD_REQUEST, {"error": str(error)}
        try:
            return HTTPStatus.OK, self.batcher(text, timeout=PATIENCE_SECONDS)
        except TimeoutError:
            return HTTPStatus.SERVICE_UNAVAILABLE, {"error": "overloaded; try again"}
        except Exception as error:
            return HTTPStatus.INTERNAL_SERVER_ERROR, {"error": f"the model failed: {error!r}"}

    def log_request(self, *details: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    daemon_threads = False  # So that closing it waits for the answers under way.
    request_queue_size = QUEUE_SIZE


@contextmanager
def open_server(model: SentenceTransformer, port: int = 0, wait: float = 0) -> Iterator[Server]:
    """Give a server to call `serve_forever` on. A batch may `wait` that many seconds to fill."""
    fn = partial(embed, model)
    with (
        Batcher(fn, BATCH_SIZE, timeout=wait, capacity=QUEUE_SIZE, isolate=True) as batcher,
        Server(("127.0.0.1", port), partial(Handler, batcher)) as server,
    ):
        yield server


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve sentence embeddings on loopback.")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one")
    parser.add_argument("--model", default=MODEL, help="a name on the model hub, or a folder")
    arguments = parser.parse_args()
    if not 0 <= arguments.port < 1 << 16:
        parser.error("--port must be from 0 to 65535")

    model = SentenceTransformer(arguments.model)
    embed(model, ["warm up"])  # No request should wait for the first call's set-up.
    with open_server(model, arguments.port) as server, suppress(KeyboardInterrupt):
        print(f"Serving http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        sys.exit(f"error: {error}")
