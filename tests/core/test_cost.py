"""Ten times the job costs ten times the calls."""

import asyncio
from contextlib import AsyncExitStack, ExitStack, suppress

import pytest

from chankit import Channel, Group, asleep, sleep
from tests.support import calls_made_by


def coroutines_fail_together(count):
    async def fail():
        await asyncio.sleep(0)
        raise OSError

    async def main():
        async with Group() as group:
            for _ in range(count):
                group.go(fail)

    with pytest.raises(ExceptionGroup) as raised:
        asyncio.run(main())
    assert len(raised.value.exceptions) == count


def nested_blocks(ending):
    def work(count):
        with suppress(ExceptionGroup), ExitStack() as stack:
            groups = []
            for _ in range(count):
                groups.append(stack.enter_context(Group()))
                sleep(0)
            ending(groups)
            sleep(0)

    return work


def nested_async_blocks(ending):
    async def main(count):
        with suppress(ExceptionGroup):
            async with AsyncExitStack() as stack:
                ending([await stack.enter_async_context(Group()) for _ in range(count)])
                await asleep(0)

    return lambda count: asyncio.run(main(count))


def nested_tasks(ending):
    async def nest(groups, count):
        async with Group() as group:
            groups.append(group)
            group.go(nest, groups, count) if len(groups) < count else ending(groups)

    async def main(count):
        with suppress(ExceptionGroup):
            await nest([], count)

    return lambda count: asyncio.run(main(count))


def withdraw_every_owner(count):
    class Owner(int):
        def __eq__(self, other):
            return int(self) == int(other)

        __hash__ = int.__hash__

    channel = Channel()
    for owner in range(count):
        channel.enqueue_recv(Owner(owner), print)
    for owner in reversed(range(count)):
        channel.withdraw(Owner(owner))
    assert channel.stats().waiting_receivers == 0


def fail(groups):
    raise OSError


ENDINGS = {
    "return": lambda groups: None,
    "cancel the outermost": lambda groups: groups[0].cancel(),
    "fail in the innermost": fail,
}
JOBS = {"fail together": coroutines_fail_together, "withdraw": withdraw_every_owner} | {
    f"{nest.__name__}, {name}": nest(ending)
    for nest in (nested_blocks, nested_async_blocks, nested_tasks)
    for name, ending in ENDINGS.items()
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_the_cost_is_linear(job):
    job(2)  # loads what it needs
    small, large = (calls_made_by(lambda count=count: job(count)) for count in (100, 1000))
    assert large < 11 * small
