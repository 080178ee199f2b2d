import gc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chankit import Group, dump
from chankit.gpu import pool, transfer
from chankit.testing import checked_device
from tests.gpu.kernels import held, scale, warm
from tests.support import until

MIB = 1 << 20


@given(st.integers(0, 1 << 50))
def test_a_size_class_holds_the_request_with_bounded_waste(nbytes):
    size = pool.size_class(nbytes)
    assert nbytes <= size <= max(512, nbytes * (1.25 if nbytes > MIB else 2))
    assert pool.size_class(size) == size


def test_steady_state_allocates_nothing_though_shapes_vary(device):
    def batches(count):
        for length in np.random.default_rng(count).integers(1100, 8000, count):
            assert scale(device.upload(np.ones(length)), 2.0).to_host().sum() == 2 * length
        stats = device.stats()
        return stats.allocations, stats.pinned_allocations, stats.bytes_reserved

    assert batches(30) == batches(300)


def test_the_counts(checked):
    x = checked.upload(np.ones(1000))
    view = scale(x, 2.0)[:1]
    view.to_host()
    del x
    stats = checked.stats()
    assert (stats.uploads, stats.downloads, stats.allocations) == (1, 1, 2)
    assert (stats.bytes_in_use, stats.peak_bytes, stats.bytes_reserved) == (8000, 16000, 16384)
    checked.reset_peak()
    del view
    assert (checked.stats().bytes_in_use, checked.stats().peak_bytes) == (0, 8000)


def test_a_chain_on_one_stream_reuses_memory_that_is_still_busy(checked):
    with checked.stream() as stream, held(stream):
        x = checked.upload(np.ones(4))
        for _ in range(100):
            x = scale(x, 2.0)
    assert x.to_host()[0] == 2.0**100
    assert checked.stats().allocations == 2


def test_memory_that_another_stream_still_reads_is_not_overwritten(device):
    warm(device)
    device.trim()
    reader, results = device.stream(), []
    outs = [device.empty(1000) for _ in range(12)]
    before = device.stats().allocations
    with held(reader, staged_bytes=8000):
        for number, out in enumerate(outs):
            x = device.upload(np.full(1000, float(number)))
            with reader:
                results.append(scale(x, 1.0, out=out))
            del x
    assert [result.to_host()[0] for result in results] == list(range(12))
    assert device.stats().allocations - before == pool.BUSY_BLOCKS


def test_an_array_that_the_garbage_collector_frees_keeps_its_events(device):
    device.trim()
    reader, out = device.stream(), device.empty(4)
    with held(reader):
        cycle = [device.upload(np.ones(4))]
        with reader:
            out.copy_from(cycle[0])
            out[:1].copy_from(out[1:2])  # So that only the cycle holds the first copy's event.
        cycle.append(cycle)
        del cycle
        gc.collect()
        recycled = [device.current_stream().record() for _ in range(5)]
        recycled[-1].wait()
        device.zeros(4).ready.wait()
    assert out.to_host().tolist() == [1] * 4


def test_a_staging_buffer_is_reused_only_after_its_copy(device):
    with device.stream() as stream, held(stream):
        batches = [device.upload(np.full(10, number)) for number in range(10)]
    assert [batch.to_host()[0] for batch in batches] == list(range(10))


def test_the_host_stages_only_so_far_ahead(checked, monkeypatch):
    monkeypatch.setattr(pool, "HOST_LEAD_BYTES", 8 * 512)
    batches = []
    with checked.stream() as stream, held(stream), pytest.raises(TimeoutError), Group(timeout=0.1):
        while True:
            batches.append(checked.upload(np.full(10, len(batches))))
    checked.upload(np.full(10, -1))
    assert [batch.to_host()[0] for batch in batches] == list(range(8))


def test_the_fifth_large_upload_waits_even_beyond_the_caches_limit(checked, monkeypatch):
    # In the proportions of 400 MiB to the real limits.
    monkeypatch.setattr(pool, "HOST_LEAD_BYTES", 64 << 10)
    checked._engine.pinned.limit = MIB
    host, batches = np.zeros(400 << 10, "uint8"), []

    def upload_all():
        with stream:
            for number in range(30):
                host[:] = number
                batches.append(checked.upload(host))

    with Group() as group, checked.stream() as stream, held(stream):
        group.go(upload_all)
        until(lambda: f"work on {checked.name}" in dump())
        assert len(batches) == checked.stats().pinned_allocations == 4
    assert [batch.to_host()[-1] for batch in batches] == list(range(30))


def test_callers_cannot_hold_unbounded_pinned_memory(checked, monkeypatch):
    monkeypatch.setattr(transfer, "LEND_UP_TO_BYTES", 2 * MIB)
    x = checked.zeros(MIB, "uint8")
    kept = [x.to_host() for _ in range(5)]
    assert list(map(checked.is_pinned, kept)) == [True, True, False, False, False]


def test_the_cache_keeps_to_its_limit_and_trim_empties_it(checked):
    checked.cache_limit = 2 * MIB
    arrays = [checked.upload(np.zeros(MIB, "uint8")) for _ in range(5)]
    checked.synchronize()
    del arrays[1:]
    assert checked.stats().bytes_reserved == 3 * MIB
    checked.trim()
    assert (checked.stats().bytes_reserved, checked.stats().pinned_bytes_reserved) == (MIB, 0)
    with pytest.raises(ValueError, match="cache_limit"):
        checked.cache_limit = -1


def test_busy_memory_is_not_freed(checked):
    checked.cache_limit = 0
    with checked.stream() as stream, held(stream):
        checked.zeros(MIB, "uint8")
        assert checked.stats().bytes_reserved == MIB
    stream.synchronize()
    assert checked.stats().bytes_reserved == 0


def test_out_of_memory_frees_the_cache_and_retries_before_it_raises():
    device = checked_device(memory=4 * MIB)
    cycle = [device.zeros(MIB, "uint8") for _ in range(4)]
    del cycle[:2]
    cycle.append(cycle)
    del cycle
    kept = device.zeros(3 * MIB, "uint8")
    with pytest.raises(MemoryError, match="2,097,152 bytes were asked for, with 3,145,728 in use"):
        device.zeros(2 * MIB, "uint8")
    assert not kept.to_host().any()
    assert device.upload([1]).to_host() == [1]


@pytest.mark.parametrize("length", [1 << 55, 1 << 70])
def test_an_absurd_size_leaves_the_device_usable(device, length):
    with pytest.raises(MemoryError, match=f"{device.name} is out of memory"):
        device.empty(length, "uint8")
    assert device.zeros(2).to_host().tolist() == [0, 0]
