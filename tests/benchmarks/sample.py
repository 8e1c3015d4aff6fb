"""A benchmark that measures nothing. Its one argument says how it ends."""

import os
import signal
import subprocess
import sys
from pathlib import Path


def main(ending, *_, output):
    if ending == "crash":
        raise RuntimeError("planted")
    if ending == "interrupt":
        os.kill(os.getppid(), signal.SIGINT)
        signal.pause()
    if ending.startswith("hang:"):
        server = subprocess.Popen(["sleep", "600"], start_new_session=True)
        Path(ending.removeprefix("hang:")).write_text(str(server.pid))
        signal.pause()
    has_missed = "true" if ending == "miss" else "false"
    output.write_text(
        f'{{"header": ["Ending"], "rows": [["{ending}"]], "has_missed": {has_missed}}}'
    )
    return ending == "miss"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:-1], output=Path(sys.argv[-1].removeprefix("--json="))))
