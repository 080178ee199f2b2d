"""The service that `etl.py` copies: pages of temperature readings, with faults that repeat."""

import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from chankit import go

PAGES, ROWS_PER_PAGE = range(20), 50


class Fault(Enum):
    BUSY = auto()  # Status 503
    GONE = auto()  # Status 410
    HANG_UP = auto()  # No answer
    CUT_SHORT = auto()  # Half of the body
    TRICKLE = auto()  # A body that never ends


# What the first requests for a page meet. Later ones are answered.
FAULTS = {
    2: [Fault.BUSY, Fault.BUSY],
    5: [Fault.HANG_UP],
    7: [Fault.TRICKLE],
    11: [Fault.BUSY] * 100,
    13: [Fault.CUT_SHORT, Fault.HANG_UP],
    17: [Fault.GONE] * 100,
}


def row_ids(page: int) -> range:
    return range(page * ROWS_PER_PAGE, (page + 1) * ROWS_PER_PAGE)


def row(row_id: int) -> dict[str, Any]:
    return {"id": row_id, "celsius": "n/a" if row_id % 250 == 249 else str(row_id / 40)}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Connections stay open.
    disable_nagle_algorithm = True
    server: "Service"

    def handle(self) -> None:
        with suppress(ConnectionError):  # The client gave up.
            super().handle()

    def do_GET(self) -> None:
        page = self.path.removeprefix("/pages/")
        if page not in map(str, PAGES):
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        body = json.dumps([row(row_id) for row_id in row_ids(int(page))]).encode()
        match self.server.next_fault(int(page)):
            case None:
                self.answer(body, len(body))
            case Fault.BUSY:
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)
            case Fault.GONE:
                self.send_error(HTTPStatus.GONE)
            case Fault.HANG_UP:
                self.close_connection = True
            case Fault.CUT_SHORT:
                self.answer(body[: len(body) // 2], len(body))
                self.close_connection = True
            case Fault.TRICKLE:
                self.answer(b"", 1 << 30)
                while True:
                    self.wfile.write(b" ")
                    time.sleep(0.005)

    def answer(self, body: bytes, length: int) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *details: object) -> None:
        pass


class Service(ThreadingHTTPServer):
    def __init__(self, faults: dict[int, list[Fault]]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.faults = faults
        self.requests = Counter[int]()

    def next_fault(self, page: int) -> Fault | None:
        to_come = self.faults.get(page, [])[self.requests[page] :]
        self.requests[page] += 1
        return to_come[0] if to_come else None


@contextmanager
def open_service(faults: dict[int, list[Fault]] = FAULTS) -> Iterator[Service]:
    with Service(faults) as service:
        go(service.serve_forever, poll_interval=0.01)
        try:
            yield service
        finally:
            service.shutdown()
