"""A program that forks, as a DataLoader does, while chankit starts its processes."""

from tests.support import run_python


def test_a_fork_during_a_start_does_not_hold_the_start_up():
    done = run_python("""
        import os, subprocess, sys, threading
        from chankit import ProcessPool

        starting, forking, fork_exec = threading.Event(), threading.Event(), subprocess._fork_exec

        def start_once_a_fork_has_begun(*args):
            starting.set()
            forking.wait()
            return fork_exec(*args)

        subprocess._fork_exec = start_once_a_fork_has_begun
        os.register_at_fork(before=forking.set)
        sys.setswitchinterval(10)
        reader, writer = os.pipe()
        with ProcessPool(1) as pool:
            answer = pool.submit(abs, -7)
            starting.wait()
            if (pid := os.fork()) == 0:
                os.close(writer)
                os.read(reader, 1)
                os._exit(0)
            try:
                print(answer.result(10))
            finally:
                os.close(writer)
                os.waitpid(pid, 0)
    """)
    assert (done.returncode, done.stdout) == (0, "7\n"), done.stderr
