"""A model's ranks as threads of this process."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from kvbaton.models.shard import Shard


class _Collectives:
    device = torch.device("cpu")

    def __init__(self, shard, turn, barrier, sent, may_share_memory):
        self.may_share_memory = may_share_memory
        self.shard, self._turn, self._barrier, self._sent = shard, turn, barrier, sent

    def all_gather(self, own, out):
        self._sent[self.shard.rank] = own
        self._turn.release()
        try:
            self._barrier.wait()
            torch.cat(self._sent, out=out)
            self._barrier.wait()
        finally:
            self._turn.acquire()

    def reduce_scatter(self, parts, out):
        ranks = self.shard.ranks
        everything = parts.new_empty(ranks * len(parts))
        self.all_gather(parts, everything)
        out.copy_(everything.view(ranks, ranks, -1)[:, self.shard.rank].sum(0))


class Ranks:
    """One runs at a time, as Triton's interpreter needs, unless they wait in shared memory."""

    def __init__(self, count, *, share_memory=False):
        self._turn = threading.Semaphore(count if share_memory else 1)
        self._barrier, sent = threading.Barrier(count), [None] * count
        self._all = [
            _Collectives(shard, self._turn, self._barrier, sent, share_memory)
            for shard in Shard(0, count).everyone()
        ]

    def run(self, work):
        """Each rank's result of `work(collectives)`."""

        def run(collectives):
            try:
                with self._turn:
                    return work(collectives)
            except threading.BrokenBarrierError:
                return None  # another rank raises the cause
            except BaseException:
                self._barrier.abort()
                raise

        with ThreadPoolExecutor(len(self._all)) as threads:
            return list(threads.map(run, self._all))
