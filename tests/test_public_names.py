import importlib
import pkgutil
import re

import pytest

from tests.support import ROOT

PACKAGES = [f"chankit.{path.parent.name}" for path in ROOT.glob("chankit/*/__init__.py")]


@pytest.mark.parametrize("name", ["chankit", *sorted(PACKAGES)])
def test_every_exported_name_is_in_the_reference(name):
    # As in MkDocs, a path means a module if it can, so `chankit.select` is not the function.
    paths = re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    shown = [pkgutil.resolve_name(path) for path in paths]
    package = importlib.import_module(name)
    exported = getattr(package, "__all__", ())
    assert [each for each in exported if getattr(package, each) not in shown] == []
