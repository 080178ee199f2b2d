import logging
import os
import signal

from chankit import Pipeline
from tests.pipeline.helpers import Counted, drain
from tests.support import until


def test_dask_survives_the_death_of_a_worker(tmp_path):
    from distributed import Client, LocalCluster

    def work(item):
        if item == 10 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return item, os.getpid()

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path,
            silence_logs=logging.CRITICAL,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        items, pids = zip(*Pipeline(range(40)).map(work, workers=4, executor=client), strict=True)
        assert items == tuple(range(40))
        assert (tmp_path / "killed").exists()
        assert os.getpid() not in pids

        # Equal calls all run, and an item that looks like a Dask task stays an item.
        pipeline = Pipeline([(abs, -1)] * 6)
        calls = pipeline.map(
            lambda x: (x, os.urandom(8)), workers=6, executor=client.get_executor()
        )
        results = list(calls)
        assert ({x for x, _ in results}, len(set(results))) == ({(abs, -1)}, 6)

        items, error = drain(Pipeline([1, 0]).map(lambda x: 1 // x, executor=client, name="f"))
        assert (items, type(error)) == ([1], ZeroDivisionError)
        assert "'f'" in error.__notes__[-1]

        for _ in Pipeline(Counted()).map(str, workers=4, executor=client):
            break
        until(lambda: not cluster.scheduler.tasks)
