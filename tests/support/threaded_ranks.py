"""A model's ranks as threads of this process. One runs at a time, as Triton's interpreter needs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from kvbaton.models.shard import Shard


class _Collectives:
    device = torch.device("cpu")

    def __init__(self, shard, turn, barrier, sent):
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


class Ranks:
    def __init__(self, count):
        self._turn, self._barrier, sent = threading.Lock(), threading.Barrier(count), [None] * count
        shards = Shard(0, count).everyone()
        self._all = [_Collectives(shard, self._turn, self._barrier, sent) for shard in shards]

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
