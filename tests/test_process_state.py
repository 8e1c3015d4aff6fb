"""The checks with which other tests wait for a process to end or to freeze."""

import signal
import subprocess
import sys

import psutil

from benchmarks.server import has_ended, wait_for
from tests.support.pods import is_frozen

SECOND_THREAD = "import threading, time; threading.Thread(target=time.sleep, args=[60]).start()"
END_MAIN_THREAD = "import ctypes; ctypes.CDLL(None).pthread_exit(None)"


def test_a_process_has_not_ended_while_a_thread_outlives_its_main_thread():
    with subprocess.Popen([sys.executable, "-c", f"{SECOND_THREAD}\n{END_MAIN_THREAD}"]) as child:
        try:
            process = psutil.Process(child.pid)
            wait_for(lambda: process.status() == psutil.STATUS_ZOMBIE)
            assert not has_ended(process)
        finally:
            child.kill()
        wait_for(lambda: has_ended(process))


def test_a_process_with_two_threads_is_frozen_only_between_sigstop_and_sigcont():
    with subprocess.Popen([sys.executable, "-c", SECOND_THREAD]) as child:
        try:
            process = psutil.Process(child.pid)
            wait_for(lambda: process.num_threads() == 2)
            assert not is_frozen(process)
            child.send_signal(signal.SIGSTOP)
            wait_for(lambda: is_frozen(process))
            child.send_signal(signal.SIGCONT)
            assert not is_frozen(process)
        finally:
            child.kill()
