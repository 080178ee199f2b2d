"""Run the benchmarks, each module in a process of its own, and print one table.

With `--publish`, also rewrite their tables in docs/performance.md, and draw the chart from it.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row, table

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "performance.md"
MODULES = [
    "channels",
    "native",
    "processes",
    "pipeline",
    "training",
    "batcher",
    "services",
    "demo",
    "gpu",
    "without_gpu",
    "graph",
    "testing",
    "gallery",
]


def measure(module: str) -> list[Row]:
    print(f"running benchmarks.{module}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "rows.json")
        command = [sys.executable, "-m", f"benchmarks.{module}"]
        environment = os.environ | {"BENCHMARK_ROWS": str(saved)}
        subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, check=True)
        return [Row(**row) for row in json.loads(saved.read_text(encoding="utf-8"))]


def publish(module: str, rows: list[Row]) -> None:
    from benchmarks.chart import draw

    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    section = module if has_gil else f"{module}, free-threaded"
    start, end = f"<!-- {section} -->\n", f"<!-- /{section} -->"
    old, new = (
        f"{re.escape(start)}.*?{re.escape(end)}",
        f"{start}\n{table(rows, targets=False)}\n\n{end}",
    )
    text = re.sub(old, lambda _: new, PAGE.read_text(encoding="utf-8"), flags=re.DOTALL)
    PAGE.write_text(text, encoding="utf-8")
    draw(text, ROOT / "docs" / "images" / "ratios.svg")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("modules", nargs="*", help=f"by default all: {', '.join(MODULES)}")
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.modules) - set(MODULES):
        parser.error(f"no module {', '.join(sorted(unknown))}")
    every_row = []
    for module in arguments.modules or MODULES:
        every_row += (rows := measure(module))
        if arguments.publish:
            publish(module, rows)
    print(table(every_row))
