"""The two ports on which every router and worker listens."""

import socket
from typing import NamedTuple


class Sockets(NamedTuple):
    main: socket.socket  # a router's API, or a worker's control port
    admin: socket.socket
