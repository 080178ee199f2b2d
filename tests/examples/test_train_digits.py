"""These need PyTorch."""

import os
import re
import subprocess
import sys

import psutil
import pytest

from chankit import Pipeline
from tests.support import ROOT, until

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]


def command(folder, workers, epochs):
    options = ["--folder", folder, "--workers", str(workers), "--epochs", str(epochs)]
    return [sys.executable, ROOT / "examples" / "train_digits.py", *options]


def train(folder, workers, epochs):
    return subprocess.check_output(command(folder, workers, epochs), text=True)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_run_resumes_with_other_workers_to_the_same_weights(tmp_path):
    torch = pytest.importorskip("torch")
    import train_digits

    def saved(folder):
        return torch.load(folder / "checkpoint.pt")

    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    printed = train(unbroken, workers=1, epochs=3)
    assert printed.count("replaced 0013-3.png") == 3
    assert float(re.search(r"epoch 2: (.*)%", printed)[1]) > 85

    # Opening a pipe blocks. With one in place of a late file, epoch 1 cannot end before the kill.
    train(broken, workers=1, epochs=1)
    paths = train_digits.DigitFiles(broken / "images" / "training").paths
    with Pipeline.indexed(paths, shuffle=True, seed=train_digits.SEED).run(epoch=1) as run:
        late = list(run)[1200]
    aside = late.rename(tmp_path / "aside")
    os.mkfifo(late)
    with subprocess.Popen(command(broken, 2, 3), stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith("resuming epoch 0")
            until(lambda: saved(broken)["loader"]["epoch"] == 1)
            descendants = psutil.Process(process.pid).children(recursive=True)
        finally:
            process.kill()
    assert len(descendants) >= 6  # Two ranks, with two workers each.
    until(lambda: all(map(has_ended, descendants)))
    aside.replace(late)

    position = saved(broken)["loader"]["position"]
    assert 0 < position <= 1200
    assert train(broken, workers=3, epochs=3).startswith(f"resuming epoch 1 at position {position}")
    bits = [
        {name: tensor.numpy().tobytes() for name, tensor in saved(folder)["model"].items()}
        for folder in (unbroken, broken)
    ]
    assert bits[0] == bits[1]
