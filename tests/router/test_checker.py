import asyncio
import contextlib
import signal

import psutil
import pytest
import uvloop

from kvbaton_router.text import grammars
from kvbaton_router.text.checker import CheckerFailed, GrammarChecker
from tests.support.hard_schemas import ENDLESS, TOO_DEEP


def test_a_grammar_that_would_hang_or_crash_a_worker_ends_only_its_trial(tiny):
    async def run():
        checker = GrammarChecker(tiny)
        hard = [f"start: {grammars.json_value(each)}" for each in (ENDLESS, TOO_DEEP)]
        faults = await asyncio.gather(*map(checker.fault_in, [*hard, 'start: "a"', "start: /(/"]))
        started = set(psutil.Process().children()) - before
        assert await checker.fault_in(hard[0]) == faults[0]
        assert set(psutil.Process().children()) - before == started, "it was not remembered"
        await checker.aclose()
        return faults

    before = set(psutil.Process().children())
    endless, deep, sound, broken = asyncio.run(run())
    assert "too complex" in endless
    assert "too complex" in deep
    assert (sound, "unclosed group" in broken, "start:" in broken) == ("", True, False)
    assert set(psutil.Process().children()) == before


def trials_since(before):
    return set(psutil.Process().children()) - before


async def signal_each_trial(before, signum, count):
    """Each as soon as it has started, and so before it can answer."""
    signalled = set()
    while len(signalled) < count:
        for process in trials_since(before) - signalled:
            process.send_signal(signum)
            signalled.add(process)
        await asyncio.sleep(0)


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV])
def test_a_trial_that_is_killed_is_run_again(tiny, signum):
    async def run():
        async with contextlib.aclosing(GrammarChecker(tiny)) as checker:
            killing = signal_each_trial(before, signum, 1)
            while_busy, _ = await asyncio.gather(checker.fault_in('start: "a"'), killing)
            await signal_each_trial(before, signal.SIGKILL, 1)
            return while_busy, await checker.fault_in('start: "b"')

    before = set(psutil.Process().children())
    assert uvloop.run(run()) == ("", "")


def test_trials_that_keep_being_killed_say_nothing_about_the_grammar(tiny):
    async def run():
        async with contextlib.aclosing(GrammarChecker(tiny)) as checker:
            killing = asyncio.create_task(signal_each_trial(before, signal.SIGKILL, 3))
            with pytest.raises(CheckerFailed):
                await checker.fault_in('start: "a"')
            await killing
            return await checker.fault_in('start: "a"')

    before = set(psutil.Process().children())
    assert uvloop.run(run()) == ""
