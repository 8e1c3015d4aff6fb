"""A process whose log goes to a pipe."""

import json
import re
import subprocess
import sys

import pytest

LINES = 6000  # of a kilobyte each: more than the pipe and the queue hold together
PROGRAM = f"""
import logging.config, sys, warnings
from kvbaton_cli.runtime import logs
from kvbaton_cli.commands import services

with services.service("test", logs.Settings("info", sys.argv[1])):
    logging.config.dictConfig(dict(version=1, disable_existing_loggers=False))  # as libraries do
    for number in range({LINES}):
        logging.getLogger("kvbaton").info("line %d %s", number, "x" * 1000)
    warnings.warn("a library's warning")
    print("still serving", flush=True)
    sys.stdin.readline()
    raise RuntimeError("the last words")
"""


@pytest.fixture
def flood():
    started = []

    def start(log_format):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        command = ["timeout", "60", sys.executable, "-c", PROGRAM, log_format]
        started.append(process := subprocess.Popen(command, text=True, **pipes))
        assert process.stdout.readline() == "still serving\n"
        return process

    yield start
    for process in started:
        with process:
            process.terminate()


def test_every_line_is_written_or_counted_and_the_last_come_before_the_exit(flood):
    lines = [json.loads(line) for line in flood("json").communicate("\n")[1].splitlines()]
    messages = [line["message"] for line in lines]
    expected, dropped = 0, 0
    for message in messages[:-2]:
        if gap := re.match(r"(\d+) log lines were dropped", message):
            expected += int(gap[1])
            dropped += int(gap[1])
        else:
            assert message.startswith(f"line {expected} ")
            expected += 1
    assert expected == LINES
    assert dropped > 0
    assert "a library's warning" in messages[-2]
    assert "the last words" in lines[-1]["exc_info"]


def test_a_log_that_nobody_reads_does_not_prevent_the_exit(flood):
    process = flood("text")
    process.stdin.close()
    assert process.wait(30) == 1
