"""Copy a flaky, paged HTTP service into SQLite, and account for every row.

    python examples/etl.py [--database FILE]

The program starts the service itself, on loopback. Some pages fail for a while, some for good, and
some rows are malformed. Each row ends up in the table `readings`, or is reported with the reason.
Running the job again on the same database is safe. Without `--database`, it is kept in memory.
"""

import argparse
import json
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import Any

from flaky_service import PAGES, open_service, row_ids

from chankit import Failure, Pipeline, RunStats, sleep

RETRIES = 3
REQUESTS_PER_SECOND = 200
ROWS_PER_TRANSACTION = 100

Row = dict[str, Any]
Reading = tuple[int, float]


class Refused(Exception):
    """The service gave an answer that asking again would not change."""


def fetch(page: int, connection: HTTPConnection) -> list[Row]:
    try:
        connection.request("GET", f"/pages/{page}")
        with connection.getresponse() as response:
            if response.status != HTTPStatus.OK:
                kind = HTTPException if response.status >= 500 else Refused
                raise kind(f"{response.status} {response.reason}")
            body = bytearray()
            while piece := response.read1():
                body += piece
                # The socket's timeout never ends an answer that trickles. The stage's does, here.
                sleep(0)
        return json.loads(body)
    except BaseException:
        connection.close()  # A retry gets this same connection, which reopens when it is used.
        raise


def parse(row: Row) -> Reading:
    return row["id"], float(row["celsius"])


@contextmanager
def open_database(path: str) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS readings (id INTEGER PRIMARY KEY, celsius)")
        yield database


def store(readings: list[Reading], database: sqlite3.Connection) -> list[Reading]:
    with database:  # All or nothing, so no row is both stored and reported.
        database.executemany("INSERT OR REPLACE INTO readings VALUES (?, ?)", readings)
    return readings


def rows_of(failure: Failure) -> list[int]:
    """The ids of the rows that a failure cost. Its item is what the failing stage was given."""
    match failure.stage:
        case "fetch":
            return list(row_ids(failure.item))
        case "parse":
            return [failure.item["id"]]
        case _:
            return [row_id for row_id, _ in failure.item]


def copy(
    port: int, pages: range, database: str, timeout: float = 0.5
) -> tuple[RunStats, list[Failure]]:
    """Copy `pages` into `database`. One attempt at a page may take `timeout` seconds."""
    job = (
        Pipeline(pages)
        .map(
            fetch,
            workers=4,
            resource=lambda: closing(HTTPConnection("127.0.0.1", port, timeout=timeout)),
            retries=RETRIES,
            retry_on=(OSError, HTTPException, json.JSONDecodeError),  # TimeoutError is an OSError.
            backoff=0.01,
            timeout=timeout,
            rate=REQUESTS_PER_SECOND,
        )
        .flat_map(iter, name="rows")
        .map(parse)
        .batch(ROWS_PER_TRANSACTION)
        .map(store, resource=partial(open_database, database))
    )
    failures: list[Failure] = []
    return job.drain(errors=failures.append), failures


def main() -> None:
    parser = argparse.ArgumentParser(description="Copy a flaky HTTP service into SQLite.")
    parser.add_argument("--database", default=":memory:", help="an SQLite file")
    arguments = parser.parse_args()

    with open_service() as service:
        stats, failures = copy(service.server_port, PAGES, arguments.database)
    print(stats)
    reported = 0
    for failure in sorted(failures, key=rows_of):
        ids = rows_of(failure)
        reported += len(ids)
        which = f"row {ids[0]}" if len(ids) == 1 else f"{len(ids)} rows from {ids[0]}"
        print(f"{which}: {failure.stage} failed with {failure.error!r}")
    print(f"{stats.delivered} rows stored, {reported} reported")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except sqlite3.Error as error:
        sys.exit(f"error: {error}")
