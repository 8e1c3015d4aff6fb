"""The signatures of thinking blocks, which clients send back unread.

They prove nothing, and a router checks none. If a client asks not to see the thinking, the
signature carries it instead, since many models need their earlier thinking between tool calls.
"""

import base64
import hashlib

_OF_SHOWN = b"kvbaton-digest:"
_OF_OMITTED = b"kvbaton-thinking:"


def sign(thinking: str, *, is_omitted: bool) -> str:
    if is_omitted:
        data = _OF_OMITTED + thinking.encode()
    else:
        data = _OF_SHOWN + hashlib.sha256(thinking.encode()).digest()
    return base64.b64encode(data).decode()


def omitted_thinking(signature: str) -> str:
    """Returns "" for a signature that carries none, such as another server's."""
    try:
        data = base64.b64decode(signature)
        return data.removeprefix(_OF_OMITTED).decode() if data.startswith(_OF_OMITTED) else ""
    except ValueError:
        return ""
