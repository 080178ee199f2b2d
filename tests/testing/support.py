"""What the kit's tests share."""

from threading import Thread

from chankit.testing import explore


def together(*functions):
    """Run each function on a plain thread, and wait for them all."""
    threads = [Thread(target=function) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def outcomes(fn, *args, **options):
    return {
        each.result if each.error is None else type(each.error)
        for each in explore(fn, *args, **options)
    }


def failures(fn, *args, **options):
    return [each for each in explore(fn, *args, **options) if each.error is not None]
