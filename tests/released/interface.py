"""Describe the public names and their parameters. Run as a module, it records them for a release.

Recording only adds: what an earlier release had stays in `interface.json`.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

from tests.support import ROOT

RECORD = Path(__file__).with_name("interface.json")

_PROTOCOLS = {
    f"__{name}__"
    for name in """
        init call enter exit aenter aexit iter aiter anext await len bool getitem setitem contains
        match_args array dlpack dlpack_device cuda_array_interface
    """.split()  # noqa: SIM905
}


def public_objects():
    """Each export, and each type that the reference documents without exporting it, by path."""
    packages = [f"chankit.{path.parent.name}" for path in ROOT.glob("chankit/*/__init__.py")]
    found = {
        f"{package.__name__}.{export}": getattr(package, export)
        for package in map(importlib.import_module, ["chankit", *packages])
        for export in getattr(package, "__all__", ())
    }
    for path in re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE):
        if (shown := pkgutil.resolve_name(path)) not in found.values():
            found[path] = shown
    return found


def describe():
    """Map each public path to its kind, and then its parameters, fields or public bases."""
    objects = public_objects()
    classes = {each for each in objects.values() if isinstance(each, type)}
    described, seen = {}, set()
    for path, thing in sorted(objects.items(), key=lambda pair: (pair[0].count("."), pair[0])):
        if not isinstance(thing, type):
            described[path] = _describe(thing)
            continue
        bases = [base for base in thing.__mro__[1:] if base in classes or _is_standard(base)]
        described[path] = ["class", *sorted(base.__name__ for base in bases)]
        if thing not in seen:
            seen.add(thing)
            described |= {f"{path}.{name}": member for name, member in _members(thing)}
    return described


def _is_standard(base):
    return base is not object and not base.__module__.startswith("chankit")


def _members(cls):
    ours = [vars(base) for base in cls.__mro__ if base.__module__.startswith("chankit")]
    fields = [field.name for field in dataclasses.fields(cls)] if _is_dataclass(cls) else []
    if fields:
        yield "__dataclass_fields__", ["fields", *fields]
    for name in sorted({name for names in ours for name in names} | set(fields)):
        if name == "__match_args__":
            yield name, ["fields", *cls.__match_args__]
        elif name == "__init__" and (issubclass(cls, enum.Enum) or _is_made_for_you(cls)):
            pass
        elif name in _PROTOCOLS or not name.startswith("_"):
            yield name, _describe(getattr(cls, name, None))
    if issubclass(cls, enum.Enum):
        yield from ((member.name, ["value"]) for member in cls)


def _is_dataclass(cls):
    return dataclasses.is_dataclass(cls) and not _is_made_for_you(cls)


def _is_made_for_you(cls):
    """The reference says not to construct these."""
    names = "Task Run Device DeviceArray Download Stream Event Variable Operation Sending Part"
    return cls.__name__ in names.split()


def _describe(thing):
    if not inspect.isroutine(thing) or hasattr(thing, "attrname"):
        return ["value"]
    parameters = inspect.signature(thing).parameters.values()
    kind = "async" if inspect.iscoroutinefunction(thing) else "function"
    return [kind, *(_spell(each) for each in parameters if each.name != "self")]


def _spell(parameter):
    """As `name`, `name=default`, `*`, `**`, `/name` if positional or `*name` if by keyword."""
    prefix = {parameter.POSITIONAL_ONLY: "/", parameter.KEYWORD_ONLY: "*"}.get(parameter.kind, "")
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return "*" if parameter.kind is parameter.VAR_POSITIONAL else "**"
    if parameter.default is parameter.empty:
        return prefix + parameter.name
    return f"{prefix}{parameter.name}={re.sub(' at 0x[0-9a-f]+', '', repr(parameter.default))}"


def breaks(released, current):
    """Whether a program that was written against one description can fail on the other."""
    (kind, *old), (new_kind, *new) = released, current
    if kind != new_kind:
        return True
    if kind in ("class", "value"):
        return not set(old) <= set(new)
    if kind == "fields":
        return old != new[: len(old)]
    old_row, new_row = ([each for each in side if each[0] != "*"] for side in (old, new))
    added = new_row[len(old_row) :] + [each for each in new if each[0] == "*" and each not in old]
    return (
        old_row != new_row[: len(old_row)]
        or not {each for each in old if each[0] == "*"} <= set(new)
        or ("*" in old and old_row != new_row)
        or any("=" not in each and each.strip("*") for each in added)
    )


if __name__ == "__main__":
    merged = describe()
    for path, released in json.loads(RECORD.read_text()).items():
        if path not in merged or breaks(released, merged[path]):
            merged[path] = released
    lines = [f"{json.dumps(path)}: {json.dumps(merged[path])}" for path in sorted(merged)]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
