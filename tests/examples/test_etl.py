import sqlite3
from contextlib import closing

import etl
import pytest
from flaky_service import FAULTS, PAGES, Fault, open_service

from tests.support import PATIENCE

MALFORMED = [249, 499, 749, 999]


@pytest.fixture
def database(tmp_path):
    return str(tmp_path / "readings.db")


def stored(database):
    with closing(sqlite3.connect(database)) as connection:
        return dict(connection.execute("SELECT id, celsius FROM readings"))


def reported(failures):
    return sorted((n, each.stage, type(each.error)) for each in failures for n in etl.rows_of(each))


def test_each_row_is_stored_or_reported_and_none_is_both(database):
    # With no attempt left to time out, the counts do not depend on the machine's load.
    faults = {page: some for page, some in FAULTS.items() if Fault.TRICKLE not in some}
    with open_service(faults) as service:
        stats, failures = etl.copy(service.server_port, PAGES, database, timeout=PATIENCE)

    lost = sorted(
        [(n, "parse", ValueError) for n in MALFORMED]
        + [(n, "fetch", etl.HTTPException) for n in range(550, 600)]
        + [(n, "fetch", etl.Refused) for n in range(850, 900)]
    )
    assert reported(failures) == lost
    assert stored(database) == {n: n / 40 for n in set(range(1000)) - {n for n, *_ in lost}}
    assert (stats.delivered, stats.failed, stats.dropped, stats.abandoned) == (896, 6, 0, 0)
    assert service.requests == dict.fromkeys(range(20), 1) | {2: 3, 5: 2, 11: 4, 13: 3}
    assert stats["fetch"].retried == 8


def test_an_answer_that_never_ends_times_out(database):
    with open_service({3: [Fault.TRICKLE] * 100}) as service:
        stats, failures = etl.copy(service.server_port, range(3, 4), database, timeout=0.05)
    assert reported(failures) == [(n, "fetch", TimeoutError) for n in range(150, 200)]
    assert (stored(database), stats["fetch"].retried) == ({}, etl.RETRIES)


def test_a_transaction_that_fails_is_reported_whole_and_leaves_nothing(database):
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("CREATE TABLE readings (id PRIMARY KEY CHECK (id != 170), celsius)")
    with open_service({}) as service:
        _, failures = etl.copy(service.server_port, range(4), database, timeout=PATIENCE)
    assert reported(failures) == [(n, "store", sqlite3.IntegrityError) for n in range(100, 200)]
    assert sorted(stored(database)) == list(range(100))


def test_the_program_gives_its_account(database, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["etl.py", "--database", database])
    etl.main()
    assert capsys.readouterr().out.splitlines()[-1] == "896 rows stored, 104 reported"
    assert len(stored(database)) == 896
