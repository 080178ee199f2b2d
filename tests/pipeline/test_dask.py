"""Stages on one real cluster, of two workers with two threads each."""

import logging
import os
import signal
import threading
import uuid

import pytest
from dask import config
from distributed import Client, LocalCluster, get_worker
from distributed.protocol.pickle import dumps

from chankit import Pipeline
from chankit.pipeline.executors import dask
from tests.pipeline.conftest import LASTING
from tests.pipeline.helpers import Counted, drain
from tests.support import PATIENCE, run_python, until


@pytest.fixture(autouse=True)
def no_thread_is_left():
    """As for other pipelines, but a worker that is restarted has new threads in this process."""
    before, lasting = set(threading.enumerate()), (*LASTING, "AsyncProcess", "QueueFeederThread")
    yield
    until(lambda: all(t in before or t.name.startswith(lasting) for t in threading.enumerate()))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with (
        # Or it gives up for good on any worker that is away 15 seconds after one of its deaths.
        config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path_factory.mktemp("dask"),
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


@pytest.fixture(scope="module")
def shared_client(cluster):
    with Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def client(cluster, shared_client):
    """Whatever a test does, the cluster ends up with nothing of it."""
    shared_client.wait_for_workers(2, PATIENCE)
    yield shared_client
    until(lambda: not cluster.scheduler.tasks and not ours(cluster.scheduler.plugins))
    until(lambda: not ours(cluster.scheduler.worker_plugins))
    shared_client.wait_for_workers(2, PATIENCE)
    until(lambda: not any(map(ours, shared_client.run(plugins_here).values())))


def ours(plugins):
    return [name for name in list(plugins) if name.startswith("chankit-")]


def plugins_here(dask_worker):
    return list(dask_worker.plugins)


def a_worker(cluster):
    return next(iter(cluster.scheduler.workers))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Model:
    """Each copy has a file in `folder` while it lives, and is in a cycle."""

    def __init__(self, folder, work=lambda item: item):
        self.folder, self.work, self.file, self.pickles = folder, work, None, 0

    def __getstate__(self):
        self.pickles += 1
        return self.folder, self.work

    def __setstate__(self, state):
        self.folder, self.work = state
        self.file, self.itself = self.folder / f"copy-{uuid.uuid4()}", self
        self.file.touch()

    def __del__(self):
        if self.file is not None:
            self.file.unlink()

    def __call__(self, item):
        return self.work(item), os.getpid(), self.file.name


def test_the_function_goes_once_to_each_worker_and_is_dropped(client, tmp_path):
    def bytes_received(dask_worker):
        return getattr(dask_worker, "bytes_received", 0)

    def count_bytes(dask_worker):
        def add(plugin, **options):
            dask_worker.bytes_received = bytes_received(dask_worker) + len(plugin)
            return dask_worker.plugin_add(plugin, **options)

        dask_worker.handlers["plugin-add"] = add

    client.run(count_bytes)
    weights = bytes(1_000_000)
    model = Model(tmp_path, lambda item: item + weights[item])
    with Pipeline(range(60)).map(model, workers=8, executor=client).run() as run:
        first = run.recv()
        assert list(tmp_path.glob("copy-*"))
        pickles = model.pickles
        items, _, copies = zip(first, *run, strict=True)
    assert items == tuple(range(60))
    assert model.pickles == pickles <= 3  # Dask tries up to three picklers
    assert len(set(copies)) <= 4
    assert [size // len(weights) for size in client.run(bytes_received).values()] == [1, 1]
    until(lambda: not list(tmp_path.glob("copy-*")))


def test_calls_that_run_at_once_have_their_own_copies(cluster, client, tmp_path):
    def meet(item):
        (tmp_path / str(item)).touch()
        until((tmp_path / str(item ^ 1)).exists)

    executor = client.get_executor(workers=[a_worker(cluster)])
    results = Pipeline(range(8)).map(Model(tmp_path, meet), workers=2, executor=executor)
    _, pids, copies = zip(*results, strict=True)
    assert (len(set(pids)), len(set(copies))) == (1, 2)
    assert all(copies[n] != copies[n + 1] for n in range(0, 8, 2))


def test_two_stages_keep_their_own_functions(client):
    pipeline = Pipeline(range(6)).filter(lambda n: n % 2, executor=client)
    pipeline = pipeline.map(lambda n: -n, workers=2, executor=client)
    assert list(pipeline) == list(pipeline) == [-1, -3, -5]


def test_workers_are_killed_and_their_successors_get_the_function(client):
    originals = set(client.run(os.getpid).values())

    def work(item):
        if item >= 10 and os.getpid() in originals:
            die()
        return item, os.getpid()

    items, pids = zip(*Pipeline(range(40)).map(work, workers=4, executor=client), strict=True)
    assert items == tuple(range(40))
    assert not {os.getpid(), *originals} & set(pids[10:])


def test_a_worker_is_killed_as_the_function_arrives(cluster, client):
    def sabotage(dask_worker):
        dask_worker.handlers["plugin-add"] = lambda **_: die()

    client.run(sabotage, workers=[victim := a_worker(cluster)])
    assert list(Pipeline(range(-9, 0)).map(abs, workers=4, executor=client)) == [*range(9, 0, -1)]
    assert victim not in cluster.scheduler.workers


def test_equal_calls_all_run_and_a_tuple_stays_an_item(client):
    pipeline = Pipeline([(abs, -1)] * 6)
    executor = client.get_executor(pure=True)
    results = list(pipeline.map(lambda x: (x, os.urandom(8)), workers=6, executor=executor))
    assert ({x for x, _ in results}, len(set(results))) == ({(abs, -1)}, 6)


def test_tasks_have_the_name_of_the_function(client):
    def analyse(item):
        return get_worker().get_current_task()

    [key] = Pipeline([1]).map(analyse, executor=client)
    assert key.startswith("analyse-")


def test_an_exception_fails_its_item(client):
    items, error = drain(Pipeline([1, 0]).map(lambda x: 1 // x, executor=client, name="f"))
    assert (items, type(error)) == ([1], ZeroDivisionError)
    assert "'f'" in error.__notes__[-1]


def test_a_function_that_cannot_be_pickled_is_an_error(client):
    lock = threading.Lock()
    items, error = drain(Pipeline([1, 2]).map(lambda x: lock, workers=2, executor=client))
    assert (items, type(error)) == ([], TypeError)


def test_a_function_that_is_too_large_is_refused(client, monkeypatch):
    monkeypatch.setattr(dask, "_MOST_BYTES", 10_000)
    model = bytes(10_000)
    items, error = drain(Pipeline([1]).map(lambda x: model[x], executor=client))
    assert (items, type(error)) == ([], ValueError) and "can send 10,000" in str(error)


def test_a_function_that_cannot_be_unpickled_is_an_error(client):
    class Fragile:
        def __reduce__(self):
            return int, ("not a number",)

        def __call__(self, item):
            return item

    items, error = drain(Pipeline([1, 2]).map(Fragile(), executor=client))
    assert (items, type(error)) == ([], ValueError)


def test_a_function_that_cannot_be_sent_is_an_error(cluster, client, monkeypatch):
    def refuse(**_):
        raise OSError("no route to a worker")

    monkeypatch.setitem(cluster.scheduler.handlers, "register_worker_plugin", refuse)
    items, error = drain(Pipeline([1, 2]).map(str, executor=client))
    assert (items, type(error), type(error.__cause__)) == ([], RuntimeError, OSError)


def test_leaving_does_not_wait_for_a_call(client, tmp_path):
    def work(item):
        if item:
            (tmp_path / "begun").touch()
            until((tmp_path / "left").exists)

    with Pipeline(Counted()).map(work, workers=4, executor=client).run():
        until((tmp_path / "begun").exists)
    (tmp_path / "left").touch()


def test_leaving_does_not_wait_for_the_function_to_arrive(client, tmp_path):
    def stall(dask_worker):
        def add(**message):
            dask_worker.handlers["plugin-add"] = dask_worker.plugin_add
            (tmp_path / "begun").touch()
            until((tmp_path / "left").exists)
            return dask_worker.plugin_add(**message)

        dask_worker.handlers["plugin-add"] = add

    client.run(stall)
    with Pipeline(Counted()).map(str, executor=client).run():
        until((tmp_path / "begun").exists)
    (tmp_path / "left").touch()


def test_a_closed_client_takes_its_function_with_it(cluster, client):
    other = Client(cluster, set_as_default=False)
    with Pipeline(Counted()).map(str, executor=other, capacity=1).run() as run:
        run.recv()
        other.close()
        until(lambda: not ours(cluster.scheduler.worker_plugins))
    items, error = drain(Pipeline([1]).map(str, executor=other))
    assert (items, str(error)) == ([], "the Dask client is closed")


def test_a_killed_client_takes_its_function_with_it(cluster, client):
    program = """
        import itertools, os, signal, sys
        from distributed import Client
        from chankit import Pipeline

        for _ in Pipeline(itertools.count()).map(str, executor=Client(sys.argv[1])):
            os.kill(os.getpid(), signal.SIGKILL)
    """
    assert run_python(program, cluster.scheduler_address).returncode == -signal.SIGKILL


def test_the_cluster_needs_no_chankit():
    parts = dask._caller("name", "f"), dask._shelf(dumps(abs)), dask._janitor("name", "client")
    program = """
        import pickle, sys
        sys.modules["chankit"] = None
        _, shelf, _ = [pickle.loads(bytes.fromhex(part)) for part in sys.argv[1:]]
        print(shelf.call(-1))
    """
    done = run_python(program, *(dumps(part).hex() for part in parts))
    assert (done.stdout, done.stderr) == ("1\n", "")
