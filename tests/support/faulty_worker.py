"""The `kvbaton` command with a step loop that tests can slow down, hang or crash.

Every step takes STEP_DELAY_S longer. A step that holds the prompt HANG never ends, one that holds
CRASH ends the process, and one that holds CRAWL takes CRAWL_S while its kernels keep finishing.
No read of KV ends while the file HANG_READS_WHILE exists. The file CORRUPT_BY can order
the faults of `corruption.py`.

For workers with several ranks: RAISE raises on rank 1, where one in FAILING_READS reads fails too.
Each rank lists its batches in BATCH_LOGS, and after loading keeps to COLLECTIVE_TIMEOUT_S.
With RANKS_APART they cannot share memory, as on two hosts. Ranks may share a GPU.
"""

import itertools
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

HANG, CRASH, CRAWL, RAISE = [300] * 8, [299] * 8, [298] * 8, [297] * 8
FOLLOWS = sys.argv[1:] == ["rank"]
CRAWL_S = 5


def install():
    from kvbaton.executor.decoder import Decoder

    forward, delay_s = Decoder.forward, float(os.environ.get("STEP_DELAY_S", 0))

    def faulty_forward(self, batch):
        def holds(marker):
            return any(batch.tokens[i : i + 8] == marker for i in range(len(batch.tokens)))

        if folder := os.environ.get("BATCH_LOGS"):
            with Path(folder, str(os.getpid())).open("a") as log:
                print(batch, file=log)
        if holds(RAISE) and FOLLOWS:
            raise RuntimeError("a planted fault")
        if holds(HANG):
            threading.Event().wait()
        if holds(CRASH):
            os._exit(70)
        for _ in range(CRAWL_S * 10 if holds(CRAWL) else 0):
            time.sleep(0.1)
            forward(self, batch)
        time.sleep(0 if FOLLOWS else delay_s)
        return forward(self, batch)

    Decoder.forward = faulty_forward


def install_on_agents():
    from torch.distributed import distributed_c10d

    from kvbaton.transport.agent import Outcome
    from kvbaton.worker.ranks import rank
    from tests.support import corruption

    start_agent = rank._start_agent

    def start_faulty_agent(task, model, on_unready):
        agent, reads = start_agent(task, model, on_unready), itertools.count(1)
        if order_file := os.environ.get("CORRUPT_BY"):
            corruption.install(model, order_file)
        if timeout_s := os.environ.get("COLLECTIVE_TIMEOUT_S"):
            distributed_c10d._set_pg_timeout(timedelta(seconds=float(timeout_s)))
        if FOLLOWS and (period := int(os.environ.get("FAILING_READS", 0))):
            start_read = agent.start_read
            agent.start_read = lambda *read: start_read(*read) if next(reads) % period else None
        if flag := os.environ.get("HANG_READS_WHILE"):
            poll = agent.poll
            agent.poll = lambda handle: Outcome.PENDING if Path(flag).exists() else poll(handle)
        return agent

    rank._start_agent = start_faulty_agent


def keep_ranks_apart():
    from kvbaton.shared_memory import SharedMemory

    def refuse(memory):
        raise FileNotFoundError(memory.name)

    SharedMemory.open = refuse


def let_ranks_share_a_gpu():
    import torch

    from kvbaton.worker.ranks import loading

    choose_gpu = loading.choose_gpu

    def choose_any(device, kernels, *, num_gpus_needed, **place):
        if device == "cuda" and num_gpus_needed > torch.cuda.device_count():
            os.environ["NCCL_HOSTID"] = str(os.getpid())  # it allows that only to two hosts
        return choose_gpu(device, kernels, **place)

    loading.choose_gpu = choose_any


if __name__ == "__main__":
    from kvbaton_cli.main import main
    from kvbaton_cli.processes import ranks

    ranks.COMMAND = (sys.executable, "-m", "tests.support.faulty_worker", "rank")
    install()
    install_on_agents()
    let_ranks_share_a_gpu()
    if os.environ.get("RANKS_APART"):
        keep_ranks_apart()
    main()
