"""The photo demo, beside the programs that one would write without a pipeline."""

import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.harness import interleave, main, ratio
from chankit import Channel
from chankit.gpu import get_device

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import photo_edges
import photo_files

COPIES = 3


def with_scipy(grey):
    smooth = np.pad(grey, 2, "edge").astype("float32")
    for axis in (0, 1):
        smooth = ndimage.correlate1d(smooth, [0.25, 0.5, 0.25], axis)
    edges = np.hypot(ndimage.sobel(smooth, 0), ndimage.sobel(smooth, 1))
    return edges[2:-2, 2:-2].clip(0, 255).astype("uint8")


def with_kernels(grey):
    frame = get_device().upload(np.pad(grey, 2, "edge")[None])
    return photo_edges.sobel(photo_edges.blur(frame)).to_host()[0]


def photos():
    """scikit-image's photos, three times over, are decoded, filtered and saved as PNG files.

    The peers read and write with the demo's own functions, and filter with SciPy or with the demo's
    kernels. Only the thread pool uses every core, as the demo does. Compiling is not timed. Every
    saved file is checked.
    """
    with tempfile.TemporaryDirectory() as folder:
        plans = (photo_files.plan(None, Path(folder, str(copy))) for copy in range(COPIES))
        todo = [photo for plan in plans for photo in plan]
        sources = {photo.source for photo in todo}
        right = {
            path: with_scipy(photo_files.read_grey(path, photo_edges.SIZE)) for path in sources
        }

        def convert(edges, photo):
            grey = photo_files.read_grey(photo.source, photo_edges.SIZE)
            photo_files.write_png(edges(grey), photo.target)

        def loop(edges):
            for photo in todo:
                convert(edges, photo)

        def on_a_pool():
            with ThreadPoolExecutor() as pool:
                list(pool.map(partial(convert, with_scipy), todo))

        def check(_):
            for photo in todo:
                saved = photo_files.read_grey(photo.target, photo_edges.SIZE)
                photo.target.unlink()
                if not np.allclose(saved, right[photo.source], atol=1):
                    return False
            return True

        loops = {
            "SciPy on a thread pool": on_a_pool,
            "a plain loop with SciPy": partial(loop, with_scipy),
            "a plain loop with the same kernels": partial(loop, with_kernels),
        }
        demo = partial(photo_edges.find_edges, todo, get_device(), Channel())
        seconds = interleave({"chankit": demo} | loops, check, rounds=5)
    note = f"{len(todo) / statistics.median(seconds['chankit']):.0f} photos/s"
    for name in loops:
        work = f"the photo demo on {get_device()}"
        yield ratio(work, name, seconds[name], seconds["chankit"], at_least=1, note=note)


if __name__ == "__main__":
    main(photos)
