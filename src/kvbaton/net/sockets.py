"""Listening sockets and addresses."""

import errno
import ipaddress
import socket

from kvbaton.errors import SetupError

_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Opens a listening socket, or raises SetupError. That names `flag` if the port is in use."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(
            address, family=family, backlog=2048, dualstack_ipv6=host == "::"
        )
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(
                f"port {port} on {host} is in use; choose another with {flag}"
            ) from None
        cause = getattr(error, "strerror", error)
        raise SetupError(f"cannot listen on {join_address(host, port)}: {cause}") from error


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not (host and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise SetupError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def url_of(listener: socket.socket) -> str:
    """The URL at which a client on this host reaches the socket."""
    host, port = listener.getsockname()[:2]
    host = _LOOPBACK_OF_WILDCARD.get(host, host)
    return f"http://{join_address(host, port)}"
