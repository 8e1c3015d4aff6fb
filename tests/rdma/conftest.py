"""These run only in the emulated machine of `make test-rdma`."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

if "kvbaton.rig=1" in Path("/proc/cmdline").read_text() or "COLLECT_RDMA" in os.environ:
    # torch takes minutes to import there. The runner names its types, but uses none in these tests.
    sys.modules["torch"] = MagicMock(version=SimpleNamespace(cuda=None))
    sys.modules["torch.distributed"] = sys.modules["torch"].distributed
    sys.modules["kvbaton.executor.loading"] = SimpleNamespace(Model=SimpleNamespace)
    sys.modules["kvbaton.worker.ranks.loading"] = SimpleNamespace(load_for=None)
else:
    collect_ignore_glob = ["*"]
