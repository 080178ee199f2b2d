"""Speeds beside the link's and plain Numba's. A slow result is no failure, but a wrong one is.

The link's speed is that of a bare copy to or from pinned memory.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from chankit._selfcheck.material import TWO, axpy, numbers, tripled
from chankit._selfcheck.peers import Plain, with_numba
from chankit._selfcheck.verdicts import expect
from chankit.gpu import Device
from chankit.pipeline import Pipeline

# Elements of float32. A slow machine stops at the first length that takes `LONG_SECONDS`.
LENGTHS = (1 << 8, 1 << 12, 1 << 16, 1 << 20, 1 << 24)
LONG_SECONDS = 0.04
REPEATS = 8  # At the full length, so that the last wait counts for little.
ROUNDS = 5


@dataclass(frozen=True)
class Speeds:
    """Medians in GB/s, for arrays of `nbytes`."""

    nbytes: int
    gb_per_second: dict[str, float]


class Contender(NamedTuple):
    run: Callable[[int], Any]  # Does the work so many times, and waits for its end.
    fetch: Callable[[Any], Any] = lambda result: result  # Brings that to the host, untimed.


class Race(NamedTuple):
    contenders: dict[str, Contender]
    wanted: Any
    arrays_moved: int = 1


Prepare = Callable[[Device, Plain, Any], Race]


def upload(device: Device, plain: Plain, host: Any) -> Race:
    pinned = device.pin_batch(host)

    def by_chankit(source: Any) -> Contender:
        return Contender(_repeated(lambda: device.upload(source, snapshot=False), _await))

    def by_numba(source: Any) -> Contender:
        target = plain.to_device(np.zeros_like(host))
        run = _repeated(lambda: plain.copy_in(target, source), lambda _: plain.synchronize())
        return Contender(run, lambda _: plain.copy_out(target, np.empty_like(host)))

    contenders = {"chankit": by_chankit(host), "chankit, pinned": by_chankit(pinned)}
    return Race(contenders | {"link": by_numba(pinned), "Numba": by_numba(host)}, host)


def download(device: Device, plain: Plain, host: Any) -> Race:
    ours, theirs = device.upload(host), plain.to_device(host)
    pinned, pageable = device.pin_batch(np.zeros_like(host)), np.zeros_like(host)
    contenders = {
        "chankit": Contender(_repeated(ours.to_host)),
        "link": Contender(_repeated(lambda: plain.copy_out(theirs, pinned))),
        "Numba": Contender(_repeated(lambda: plain.copy_out(theirs, pageable))),
    }
    return Race(contenders, host)


def kernel(device: Device, plain: Plain, host: Any) -> Race:
    arrays = [np.zeros_like(host), host, host + 1]
    out, x, y = device.upload_batch(arrays)
    their_out, their_x, their_y = map(plain.to_device, arrays)
    by_numba = partial(plain.axpy, their_out, their_x, their_y, TWO)
    contenders = {
        "chankit": Contender(_repeated(lambda: axpy(x, y, TWO, out=out), _await)),
        "Numba": Contender(
            _repeated(by_numba, lambda _: plain.synchronize()),
            lambda _: plain.copy_out(their_out, np.empty_like(host)),
        ),
    }
    return Race(contenders, 3 * host + 1, arrays_moved=3)


def pipeline(device: Device, plain: Plain, host: Any) -> Race:
    x, out, result = plain.to_device(host), plain.to_device(host), np.zeros_like(host)

    def by_chankit(count: int) -> Any:
        for each in Pipeline([host] * count).to(device).map(tripled).to_host():
            last = each
        return last

    def by_numba() -> Any:
        plain.copy_in(x, host)
        plain.axpy(out, x, x, TWO)
        return plain.copy_out(out, result)

    contenders = {"chankit": Contender(by_chankit), "Numba": Contender(_repeated(by_numba))}
    return Race(contenders, 3 * host)


def _await(array: Any) -> None:
    array.ready.wait()


def _repeated(
    step: Callable[[], Any], finish: Callable[[Any], None] = lambda result: None
) -> Callable[[int], Any]:
    def run(count: int) -> Any:
        for _ in range(count):
            result = step()
        finish(result)
        return result

    return run


def _round(race: Race, repeats: int) -> dict[str, float]:
    """Each contender's seconds for one repeat. They take turns, and so meet the same noise."""
    seconds = {}
    for name, (run, fetch) in race.contenders.items():
        start = time.perf_counter()
        result = run(repeats)
        seconds[name] = (time.perf_counter() - start) / repeats
        expect(f"the result of {name}", fetch(result), race.wanted)
    return seconds


def _is_slow(race: Race) -> bool:
    """Whether some contender takes long in several rounds running, so that it is not by chance."""
    return all(max(_round(race, 1).values()) > LONG_SECONDS for _ in range(3))


def _measure(prepare: Prepare, device: Device, plain: Plain) -> Speeds:
    for length in LENGTHS:
        race = prepare(device, plain, host := numbers(length))
        repeats = REPEATS if length == LENGTHS[-1] else 1
        _round(race, repeats)  # It compiles, and fills the pools.
        if length == LENGTHS[-1] or _is_slow(race):
            break
    rounds = [_round(race, repeats) for _ in range(ROUNDS)]
    gigabytes = host.nbytes * race.arrays_moved / 1e9
    medians = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    return Speeds(host.nbytes, {name: gigabytes / each for name, each in medians.items()})


def _timed(prepare: Prepare) -> Callable[[Device], Speeds]:
    def check(device: Device) -> Speeds:
        return with_numba(device, partial(_measure, prepare, device))

    check.__name__ = prepare.__name__
    return check


CHECKS = tuple(map(_timed, (upload, download, kernel, pipeline)))
