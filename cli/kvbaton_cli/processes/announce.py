"""What `serve` shows while it starts, and when it is ready."""

import json
import shlex

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn

from kvbaton_cli.processes.children import Child
from kvbaton_cli.processes.parent import Report
from kvbaton_cli.runtime import logs
from kvbaton_cli.runtime.outlet import Outlet

_STDOUT = 1


class Announcer:
    def __init__(self, workers: list[Child], ready_message: str) -> None:
        self._ready_message: str | None = ready_message
        console = Console(stderr=True)
        columns = ("{task.description}", BarColumn(), TaskProgressColumn())
        self._progress = Progress(*columns, console=console, redirect_stdout=False)
        self._tasks = {w: self._progress.add_task(f"Loading {w.name}", total=1) for w in workers}
        self._quarters = dict.fromkeys(workers, 0)
        self._live = console.is_terminal
        if self._live:
            self._progress.start()

    def on_report(self, child: Child, report: Report) -> None:
        if self._ready_message is None:  # a restart
            return
        if report.loaded is not None:
            self._progress.update(self._tasks[child], completed=report.loaded)
            if not self._live and self._quarters[child] < (quarter := int(report.loaded * 4)):
                self._quarters[child] = quarter
                logs.say(f"Loading {child.name}: {quarter * 25}%")
        if report.ready:
            self.close()
            Outlet(_STDOUT).put(self._ready_message)  # the log may have filled this pipe too
            self._ready_message = None

    def close(self) -> None:
        if self._live:
            self._live = False
            self._progress.stop()


def ready_message(name: str, api_url: str, admin_url: str, *, chat: bool, keys: int) -> str:
    question = "What is the capital of France?"
    prompt = {"messages": [{"role": "user", "content": question}]} if chat else {"prompt": question}
    body = json.dumps({"model": name, **prompt, "max_tokens": 64})
    key = "$KVBATON_API_KEY" if keys == 1 else "ONE_OF_THE_KEYS"
    lines = [
        f"curl {api_url}/v1/{'chat/' if chat else ''}completions",
        "-H 'Content-Type: application/json'",
        *([f'-H "Authorization: Bearer {key}"'] if keys else []),
        f"-d {shlex.quote(body)}",
    ]
    request = " \\\n    ".join(lines)
    return (
        f"\nkvbaton is ready, serving {name} at {api_url}/v1\n\n  {request}\n\n"
        f"Metrics are at {admin_url}/metrics, and a live page is at {admin_url}/admin/status.\n"
        "Ctrl-C finishes the open streams and stops."
    )
