"""From PTX to a cubin. That is done here, since a driver rejects PTX that is newer than itself.

So does nvJitLink, and installing PyTorch can leave it older than NVVM, which writes the PTX. NVVM
stamps its own version on all PTX, whatever that uses, so the linker's is put there instead.
"""

from __future__ import annotations

import re
from typing import Any

from cuda.bindings import nvjitlink
from numba.core.errors import NumbaError

_TOO_NEW = re.compile(r"Unsupported \.version [\d.]+; current version is '([\d.]+)'")


def start_link(capability: tuple[int, int]) -> Any:
    return nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])


def to_cubin(ptx: str, capability: tuple[int, int]) -> bytes:
    try:
        return _link(ptx, capability)
    except NumbaError as error:
        if not (too_new := _TOO_NEW.search(str(error))):
            raise
    try:
        return _link(re.sub(r"(?m)^\.version .*", f".version {too_new[1]}", ptx), capability)
    except NumbaError as error:
        raise NumbaError(f"{error}\n{_remedy()}") from None


def note_if_too_new(error: Exception) -> bool:
    """If Numba's own linking failed because nvJitLink is too old, add the remedy to its error."""
    if too_new := bool(_TOO_NEW.search(str(error))) or "ERROR_OUTDATED_LIBRARY" in str(error):
        error.add_note(_remedy())
    return too_new


def _remedy() -> str:
    version = "{}.{}".format(*nvjitlink.version())
    return (
        f"nvidia-nvjitlink {version} is older than nvidia-nvvm; "
        f"run `pip install 'nvidia-nvvm=={version}.*'`"
    )


def _link(ptx: str, capability: tuple[int, int]) -> bytes:
    link = start_link(capability)
    try:
        source = ptx.encode()
        nvjitlink.add_data(link, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(link)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(link))
        nvjitlink.get_linked_cubin(link, cubin)
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(link))
        nvjitlink.get_error_log(link, log)
        raise NumbaError(log.rstrip(b"\0").decode(errors="replace")) from None
    finally:
        nvjitlink.destroy(link)
    return bytes(cubin)
