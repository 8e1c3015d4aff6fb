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
    """Shows the workers' loading: as bars on a terminal, and otherwise as a line each quarter."""

    def __init__(self, workers: list[Child], ready_message: str) -> None:
        self._ready_message: str | None = ready_message
        console = Console(stderr=True)
        columns = ("{task.description}", BarColumn(), TaskProgressColumn())
        self._progress = Progress(*columns, console=console, redirect_stdout=False)
        self._tasks = {w: self._progress.add_task(f"Loading {w.name}", total=1) for w in workers}
        self._quarters_shown = dict.fromkeys(workers, 0)
        self._shows_bars = console.is_terminal
        if self._shows_bars:
            self._progress.start()

    def on_report(self, child: Child, report: Report) -> None:
        if self._ready_message is None:  # it was ready before, so a child has restarted
            return
        if report.loaded is not None:
            self._progress.update(self._tasks[child], completed=report.loaded)
            quarters = int(report.loaded * 4)
            if not self._shows_bars and quarters > self._quarters_shown[child]:
                self._quarters_shown[child] = quarters
                logs.say(f"Loading {child.name}: {quarters * 25}%")
        if report.ready:
            self.close()
            Outlet(_STDOUT).put(self._ready_message)  # the log may have filled this pipe too
            self._ready_message = None

    def close(self) -> None:
        if self._shows_bars:
            self._shows_bars = False
            self._progress.stop()


def ready_message(
    names: list[str],
    api_url: str,
    admin_url: str,
    *,
    has_chat: bool,
    num_api_keys: int,
    has_tenants: bool,
) -> str:
    """Says where the server is, with a curl command to try. It never shows a key."""
    question = "What is the capital of France?"
    prompt: dict[str, object]
    if has_chat:
        route = "chat/completions"
        prompt = {"messages": [{"role": "user", "content": question}]}
    else:
        route = "completions"
        prompt = {"prompt": question}
    lines = [f"curl {api_url}/v1/{route}", "-H 'Content-Type: application/json'"]
    if num_api_keys or has_tenants:
        key = "$KVBATON_API_KEY" if num_api_keys == 1 else "ONE_OF_THE_KEYS"
        lines.append(f'-H "Authorization: Bearer {key}"')
    body = json.dumps({"model": names[0], **prompt, "max_tokens": 64})
    lines.append(f"-d {shlex.quote(body)}")
    request = " \\\n    ".join(lines)
    return (
        f"\nkvbaton is ready, serving {', '.join(names)} at {api_url}/v1\n\n  {request}\n\n"
        f"Metrics are at {admin_url}/metrics, and a live page is at {admin_url}/admin/status.\n"
        "Ctrl-C finishes the open streams and stops."
    )
