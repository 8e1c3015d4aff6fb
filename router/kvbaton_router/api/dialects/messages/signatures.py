"""The signatures of thinking blocks, which clients send back unread.

They prove nothing, and a router checks none. If a client asks not to see the thinking, the
signature carries it instead, since many models need their earlier thinking between tool calls.
"""

import base64
import hashlib

from kvbaton_router.api.dialects.resent import pack_reasoning

_OF_SHOWN = b"kvbaton-digest:"


def sign(thinking: str, *, is_omitted: bool) -> str:
    if is_omitted:
        return pack_reasoning(thinking)
    return base64.b64encode(_OF_SHOWN + hashlib.sha256(thinking.encode()).digest()).decode()
