"""Say plainly, before a long install, if this Python could not build chankit's compiled core."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

ADVICE = """chankit's core is compiled, but {}. Install it, and run make again:
  Debian or Ubuntu:  sudo apt install build-essential python3-dev
  Fedora:            sudo dnf install gcc python3-devel
  macOS:             xcode-select --install"""

compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))[0]
if shutil.which(compiler) is None:
    sys.exit(ADVICE.format(f"there is no C compiler: {compiler!r} was not found"))
if not (header := Path(sysconfig.get_path("include"), "Python.h")).exists():
    sys.exit(ADVICE.format(f"Python's C header is missing: there is no {header}"))
