"""Draw the headline ratios from the tables of docs/performance.md."""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

# Each bar's label, and how its row of a table begins. Both sides of each do the same work.
HEADLINES = {
    "Threads, capacity 1024 / queue.Queue": "capacity 1024, 1x1 threads | queue.Queue",
    "Threads, unbuffered / pygo-routines": "rendezvous, 1x1 threads | pygo-routines",
    "Select over 4 channels / pygo-routines": "select over 4 channels | pygo-routines",
    "Thread to asyncio / culsans": "thread to asyncio | culsans",
    "Compiled channel, capacity 1024 / Go": "compiled, capacity 1024, 1x1 | ",
    "Compiled select / Go": "compiled select over 4 channels | ",
    "Three no-op stages / threads and queues": "three no-op stages, 20,000 items | threads",
    "Small items between processes / pyzmq": "small tuples, one way | pyzmq",
    "Large training samples / DataLoader": "3x224x224 float32 samples",
    "JPEGs for training / DataLoader": "distinct JPEGs, decoded and resized",
    "Photo demo / SciPy on a thread pool": "the photo demo on cpu | SciPy on a thread pool",
}


def draw(page: str, path: Path) -> None:
    bars = {}
    for label, start in HEADLINES.items():
        if row := re.search(rf"^\| {re.escape(start)}.*?\| ([\d.]+)x \|", page, re.MULTILINE):
            bars[label] = float(row[1])
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6f97" if value >= 1 else "#a0a0a0" for value in bars.values()]
    axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt=" {:.1f}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("chankit's throughput as a multiple of the peer's")
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.hashsalt": "chankit"}):  # the same figures give the same file
        figure.savefig(path, metadata={"Date": None})
