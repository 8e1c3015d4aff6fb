"""The two ports on which every router and worker listens."""

import socket
from typing import NamedTuple

from kvbaton.errors import SetupError
from kvbaton.net.sockets import listen

_USUAL_ADMIN_PORT = 8001


class Sockets(NamedTuple):
    main: socket.socket  # a router's API, or a worker's control port
    admin: socket.socket

    @classmethod
    def listen(cls, host: str, port: int, admin_port: int) -> "Sockets":
        """Opens both by their flags. Raises SetupError."""
        if port == admin_port == _USUAL_ADMIN_PORT:  # command lines for vLLM often take that one
            admin_port += 1
        if port and port == admin_port:
            raise SetupError(f"--port and --admin-port are both {port}; choose another for one")
        return cls(listen(host, port, "--port"), listen(host, admin_port, "--admin-port"))
