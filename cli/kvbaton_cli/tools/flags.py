"""The flags that several tools share."""

from pathlib import Path
from typing import Annotated

from kvbaton_cli.commands.flag_kinds import client_flag, flag

RouterHost = Annotated[str, flag("host", "The router's address.", metavar="ADDRESS")]
ApiKey = Annotated[str | None, client_flag("api-key", "The server's API key.", metavar="KEY")]
Trace = Annotated[
    Path | None,
    flag("trace", "A trace of requests, in Azure's CSV or Mooncake's JSON lines."),
]
Divide = Annotated[
    int, flag("divide", "Divide the trace's lengths by this number.", min=1, max=512)
]
