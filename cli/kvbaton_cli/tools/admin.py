"""`kvbaton status` and `kvbaton drain`, which talk to a router's admin port."""

import time
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from kvbaton.errors import SetupError
from kvbaton_cli.commands.flag_kinds import flag
from kvbaton_cli.commands.flags import RouterAdminPort
from kvbaton_cli.tools.admin_client import AdminClient
from kvbaton_cli.tools.flags import RouterHost

_COLUMNS = (
    "id",
    "role",
    "state",
    "pid",
    "running",
    "waiting",
    "kv blocks",
    "version",
    "fingerprint",
    "transport",
    "weights",
    "kv dtype",
    "model",
    "pod",
    "node",
)


def status(host: RouterHost = "127.0.0.1", admin_port: RouterAdminPort = 8001) -> None:
    """Show a router's workers, and how KV travels between them."""
    table = Table(*_COLUMNS, box=None, pad_edge=False)
    routes = Table("KV to", "from", "transport", box=None, pad_edge=False)
    for worker in AdminClient(host, admin_port).workers():
        for peer, transport in worker["transports"].items():
            routes.add_row(worker["id"], peer, transport)
        cells = _cells_of(worker)
        table.add_row(*(str(cells[column]) for column in _COLUMNS))
    console = Console(markup=False, width=400)  # a cut id would be useless for `drain`
    console.print(table)
    if routes.row_count:
        console.print()
        console.print(routes)


def _cells_of(worker: dict[str, Any]) -> dict[str, Any]:
    """A worker as /admin/workers gives it, with the columns that are made from its fields."""
    is_leaving = worker["leaving"] and worker["state"] == "ready"
    return worker | {
        "state": "ready, leaving" if is_leaving else worker["state"],
        "kv blocks": f"{worker['kv_blocks_used']}/{worker['kv_blocks_total']}",
        "transport": ",".join(sorted(set(worker["transports"].values()))) or "-",
        # A router of the first release does not give these.
        "weights": worker.get("weights", "-"),
        "kv dtype": worker.get("kv_dtype", "-"),
        "model": worker.get("model", "-"),
        "pod": worker.get("pod") or "-",
        "node": worker.get("node") or "-",
    }


def drain(
    worker: Annotated[
        str, typer.Argument(metavar="WORKER", help="The worker's id, as `status` shows it.")
    ],
    host: RouterHost = "127.0.0.1",
    admin_port: RouterAdminPort = 8001,
    timeout: Annotated[
        float, flag("timeout", "How long to wait; 0 does not wait.", min=0, metavar="SECONDS")
    ] = 600,
) -> None:
    """Move a worker's requests to its peers, and wait until it has stopped."""
    client = AdminClient(host, admin_port)
    client.drain(worker)
    if not timeout:
        print(f"{worker} is draining")
        return
    deadline = time.monotonic() + timeout
    while any(each["id"] == worker for each in client.workers()):
        if time.monotonic() > deadline:
            raise SetupError(f"{worker} is still draining after {timeout:g} s")
        time.sleep(0.1)
    print(f"{worker} has stopped")
