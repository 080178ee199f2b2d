import importlib.util
import inspect
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

_UNHURRIED = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("quick", derandomize=True, database=None, **_UNHURRIED)
settings.register_profile("sweep", max_examples=1000, print_blob=True, **_UNHURRIED)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# A background job starts with Ctrl-C ignored, and would hand that on to the programs under test.
signal.signal(signal.SIGINT, signal.default_int_handler)

# numba-cuda has no free-threaded build.
collect_ignore_glob = [] if importlib.util.find_spec("numba_cuda") else ["gpu/test_cuda*.py"]


def pytest_generate_tests(metafunc):
    """Run each coroutine test on asyncio's loop and on uvloop."""
    if inspect.iscoroutinefunction(metafunc.function):
        metafunc.fixturenames.append("loop_module")
        metafunc.parametrize("loop_module", ["asyncio", "uvloop"])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    pytest.importorskip(pyfuncitem.callspec.params["loop_module"]).run(pyfuncitem.obj(**arguments))
    return True
