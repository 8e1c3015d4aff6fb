"""The `encrypted_content` of a reasoning item, which is all of it that some clients send back.

It is only encoded. There is nothing to hide, since the same item shows the text.
"""

import base64

_PREFIX = "kvbaton1:"


def pack_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Returns "" for what another server wrote, and for what is damaged."""
    if not packed.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
