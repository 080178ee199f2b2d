"""Run every Python example of the manual. The blocks of one page share a namespace.

A `text` block that directly follows an example is what it must print. There, `...` is any text.
"""

import doctest
import io
import re
from contextlib import redirect_stdout

from sybil import Sybil
from sybil.evaluators.python import PythonEvaluator
from sybil.parsers.markdown import CodeBlockParser

OUTPUT = re.compile(r"(?:```)?\s*^```text\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_example(example):
    with redirect_stdout(printed := io.StringIO()):
        PythonEvaluator()(example)
    shown = OUTPUT.match(example.document.text, example.region.end)
    if shown and not doctest.OutputChecker().check_output(
        shown[1], printed.getvalue(), doctest.ELLIPSIS
    ):
        return f"it printed:\n{printed.getvalue()}\nbut the page shows:\n{shown[1]}"
    return None


pytest_collect_file = Sybil(
    [CodeBlockParser("python", run_example)], patterns=["README.md", "docs/*.md"]
).pytest()
