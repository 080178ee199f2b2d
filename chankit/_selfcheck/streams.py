"""The order of work between streams, and the host's ways to wait for it."""

import asyncio
import time

import numpy as np

from chankit._selfcheck.material import delay, numbers, tripled, unfinished
from chankit._selfcheck.verdicts import Mismatch, expect
from chankit.channels import Channel
from chankit.gpu import Device
from chankit.select.algorithm import select
from chankit.tasks import go


def a_read_follows_its_write(device: Device) -> None:
    tripled(device.zeros(1, "float32"))  # Or compiling would outlast the delay.
    host = numbers(10_000)
    x = unfinished(device, host)
    with device.stream():
        expect("a kernel's result on another stream", tripled(x), 3 * host)


def a_write_follows_its_readers(device: Device) -> None:
    host = numbers(10_000)
    x = device.upload(host)
    x.ready.wait()
    with device.stream():
        delay(device)
        copied = x.copy()
    x.copy_from(np.zeros_like(host))
    x.ready.wait()
    expect("a copy whose source was then overwritten", copied, host)


def memory_is_reused_in_order(device: Device) -> None:
    hosts, copies = numbers((20, 10_000)), []
    with device.stream() as slow:
        delay(device)
    for host in hosts:
        x = device.asarray(host)
        with slow:
            copies.append(x.copy())
    device.current_stream().synchronize()
    expect("a copy whose source was then dropped", [each.to_host() for each in copies], hosts)


def every_kind_of_wait(device: Device) -> None:
    hosts = numbers((3, 10_000))
    expect("a download on a thread", go(unfinished(device, hosts[0]).to_host).result(), hosts[0])
    awaited = asyncio.run(unfinished(device, hosts[1]).ato_host())
    expect("a download in a coroutine", awaited, hosts[1])
    download = unfinished(device, hosts[2]).start_download()
    select(download.ready, Channel[None]())
    expect("a selected download", download.result(timeout=0), hosts[2])


def tracing(device: Device) -> None:
    slack = 0.1  # In seconds, since two clocks are compared.
    start = time.perf_counter() - slack
    with device.stream(traced=True) as stream:
        device.upload(numbers(10_000)).to_host()
    spans = [moment for span in stream.spans() for moment in (span.start, span.end)]
    times = [start, *spans, time.perf_counter() + slack]
    if len(spans) != 4 or times != sorted(times):
        raise Mismatch(f"the times of an upload and a download are out of order: {times}")


CHECKS = (
    a_read_follows_its_write,
    a_write_follows_its_readers,
    memory_is_reused_in_order,
    every_kind_of_wait,
    tracing,
)
