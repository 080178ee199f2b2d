"""Batches that flow through the device, with each step on a stream of its own."""

import numpy as np

from chankit._selfcheck.material import numbers, tripled
from chankit._selfcheck.verdicts import expect
from chankit.gpu import BufferedReader, Device
from chankit.pipeline import Pipeline, stack


def stacked_batches(device: Device) -> None:
    samples = numbers((250, 64, 64))
    stages = Pipeline(samples).batch(8, collate=stack).to(device).map(tripled).to_host()
    expect("the pipeline's output", np.concatenate(list(stages)), 3 * samples)


def reading_ahead(device: Device) -> None:
    batches = [numbers(length) for length in range(20_000, 100_000, 2000)]
    with BufferedReader(batches, device) as reader:
        results = [tripled(batch).to_host() for batch in reader]
    expect("the reader's output", np.concatenate(results), 3 * np.concatenate(batches))


CHECKS = (stacked_batches, reading_ahead)
