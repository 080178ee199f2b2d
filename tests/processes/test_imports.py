"""Children import what their parent has, and a module that starts them does not do so for ever."""

import textwrap

import pytest

from tests.support import run_python


@pytest.fixture
def run_beside(tmp_path):
    """Run a program in a folder that has these modules."""

    def run_beside(source, **modules):
        for name, text in modules.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        preamble = "import chankit, os, sys\nos.chdir(sys.argv[1])\n"
        process = run_python(preamble + textwrap.dedent(source), tmp_path)
        assert (process.returncode, process.stderr) == (0, "")
        return process.stdout.splitlines()

    return run_beside


def test_a_module_from_an_earlier_working_directory_is_found(run_beside):
    source = """
        import earlier
        os.chdir(os.sep)
        print(chankit.spawn(earlier.answer).result())
    """
    assert run_beside(source, earlier="def answer(): return 42") == ["42"]


@pytest.mark.parametrize(
    "work",
    [
        "with Group() as group: group.spawn(double, 1)",
        "with ProcessPool(1) as pool: pool.submit(double, 1).result()",
        "list(Pipeline([1]).map(double, executor='processes'))",
    ],
    ids=["spawn", "pool", "stage"],
)
def test_a_module_that_sends_its_own_function_as_it_is_imported_is_refused(run_beside, work):
    eager = f"""
        import os
        from chankit import Group, Pipeline, ProcessPool

        os.environ["LINEAGE"] = os.environ.get("LINEAGE", "") + " " + str(os.getpid())
        assert len(set(os.environ["LINEAGE"].split())) < 3  # or a failure would have no end

        def double(number):
            return 2 * number

        {work}
    """
    source = """
        try:
            import eager
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                (error,) = error.exceptions
            print(error)
    """
    (line,) = run_beside(source, eager=eager)
    assert line.startswith("module 'eager' gives work to other processes while it is being")


def test_a_modules_own_pool_starts_no_processes_in_its_workers_until_they_use_it(run_beside):
    service = """
        import os
        from chankit import ProcessPool

        os.environ["GENERATION"] = os.environ.get("GENERATION", "") + "+"
        assert len(os.environ["GENERATION"]) < 4

        def greet():
            print(os.environ["GENERATION"])

        def end():
            pool.shutdown()

        def delegate():
            return pool.submit(abs, -7).result()

        pool = ProcessPool(1, initializer=greet)
    """
    source = """
        import service
        service.pool.submit(service.end).result()
        service.pool.submit(os._exit, 1).exception()
        print(service.pool.submit(service.delegate).result())
    """
    assert run_beside(source, service=service) == ["++", "++", "+++", "7"]
