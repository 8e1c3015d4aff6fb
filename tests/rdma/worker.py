"""The product's whole worker, around a checksum model in a numpy pool."""

from types import SimpleNamespace

import numpy as np
import uvloop

from kvbaton.core.step_time import Costs
from kvbaton.net.sockets import listen
from kvbaton.protocol.cache_groups import ONE_FULL_GROUP
from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton.protocol.messages import ModelIdentity
from kvbaton.protocol.record import BLOCK_TOKENS
from kvbaton.worker.ranks import rank
from kvbaton.worker.settings import WorkerSettings
from kvbaton_cli.processes.ranks import Processes
from kvbaton_cli.runtime import logs
from kvbaton_decode.service import run_decode
from kvbaton_prefill.service import run_prefill
from tests.sim.devices import ChecksumDevice

BLOCKS, BLOCK_BYTES = 128, 256 << 10
FINGERPRINT = Fingerprint(*["checksum"] * len(Fingerprint.__struct_fields__))
IDENTITY = ModelIdentity(("checksum",), from_hub=False, weights_sample=None)


def load_for(*_):
    pool = np.full((BLOCKS, BLOCK_TOKENS, BLOCK_BYTES // BLOCK_TOKENS // 8), -1, np.int64)
    device = ChecksumDevice(BLOCKS)
    device.memory = pool[:, :, -1]  # a block's slots lie all over it, the last at its very end
    return SimpleNamespace(
        runner=device.runner,
        guides=device.guides,
        fingerprint=FINGERPRINT,
        identity=IDENTITY,
        cache=SimpleNamespace(
            data_ptr=lambda: pool.ctypes.data,
            device=SimpleNamespace(index=None),
            nbytes=pool.nbytes,
        ),
        kv_heads=range(1),
        shared_weights=None,
        backend=SimpleNamespace(
            progress=int,
            activate=lambda: None,
            description="a checksum model",
            name="checksum",
            is_async=False,
        ),
        config=SimpleNamespace(
            architecture=SimpleNamespace(vocab_size=device.vocab_size, experts=None),
            graph=SimpleNamespace(state_layout=None),
        ),
        memory_plan=SimpleNamespace(
            blocks=BLOCKS,
            block_bytes=BLOCK_BYTES,
            max_len=BLOCKS * BLOCK_TOKENS,
            max_batch_tokens=BLOCKS * BLOCK_TOKENS,
            max_running=256,
            pool_tokens=BLOCKS * BLOCK_TOKENS,
            cache_groups=ONE_FULL_GROUP,
            state_blocks=0,
            state_bytes=0,
            max_adapters=0,
            adapter_values=0,
            weight_bytes=0,
            weights="no",
            costs=Costs(),
            kv_dtype="int64",
        ),
    )


def run_worker(role, port, admin_port, token, require_rdma):
    logs.configure(logs.Settings("info"), role)
    settings = WorkerSettings(
        model="checksum",
        revision=None,
        options=None,
        launcher=Processes(logs.Settings("info")),
        threads=1,
        memory_bytes=0,
        cluster_tokens=lambda: [token],
        token_gap_s=600,  # so that even an emulated core computes a prompt in one step
        control=listen("127.0.0.1", port, "the control port"),
        admin=listen("127.0.0.1", admin_port, "the admin port"),
        require_rdma=require_rdma,
        transfer_timeout_s=120,
        lease_timeout_s=240,
    )
    rank.load_for = load_for
    uvloop.run({"prefill": run_prefill, "decode": run_decode}[role](settings))
