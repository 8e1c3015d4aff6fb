"""What an agent sends again with each request, and every dialect must therefore be able to read."""

import base64

_REASONING_PREFIX = b"kvbaton-thinking:"


def pack_reasoning(text: str) -> str:
    """Returns the text for an opaque field, which is all that some clients send back.

    It is only encoded, since it is the client's own.
    """
    return base64.b64encode(_REASONING_PREFIX + text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """Returns "" for what another server wrote, and for what is damaged."""
    try:
        data = base64.b64decode(packed, validate=True)
        is_ours = data.startswith(_REASONING_PREFIX)
        return data.removeprefix(_REASONING_PREFIX).decode() if is_ours else ""
    except ValueError:
        return ""


def left_out_note(kind: str) -> str:
    """What the model reads in place of a tool's output of a kind such as "an image".

    A refusal would end the agent's work for good.
    """
    return f"[Left out: {kind}. This model reads only text.]"
