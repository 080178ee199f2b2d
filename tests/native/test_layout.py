"""`layout.py` says what the extension's source does."""

import ctypes
import re
from pathlib import Path

from chankit.native import layout

SOURCE = re.sub(r" *#.*", "", (Path(layout.__file__).parent / "parts" / "layout.pyx").read_text())


def test_the_structs_have_the_same_fields():
    defined = {
        name: [
            (field, 64 if kind == "Gap" else 8)
            for kind, field in re.findall(r"(\w+) \*?(\w+)", body)
        ]
        for name, body in re.findall(r"cdef struct (\w+):\n(.*?)(?=^cdef)", SOURCE, re.S | re.M)
    }
    mirrored = {
        name: [(field, ctypes.sizeof(kind)) for field, kind in struct._fields_]
        for name, struct in vars(layout).items()
        if isinstance(struct, type) and issubclass(struct, ctypes.Structure)
    }
    assert "Ring" in defined and mirrored == defined


def test_the_constants_have_the_same_values():
    defined = {name: int(value) for name, value in re.findall(r"([A-Z_]+) = (-?\d+)", SOURCE)}
    assert "PENDING" in defined and {name: getattr(layout, name) for name in defined} == defined
