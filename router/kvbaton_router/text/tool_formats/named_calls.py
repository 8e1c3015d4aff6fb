"""What the formats share in which markers set a tool's name apart from its arguments."""

import re
from abc import abstractmethod
from typing import ClassVar

from kvbaton_router.text.grammars import literal
from kvbaton_router.text.reader import BLANKS, Reading, ReplyReader
from kvbaton_router.text.tool_formats.interface import ToolFormat, UnenforceableTool

_NAME_CHARACTER = re.compile(r'[^\s<>"\[\]{}]')  # no marker can begin within a name
_MAX_NAME_LENGTH = 300  # that of a tool, with what a format adds to it


def read_name(reader: ReplyReader) -> Reading[str]:
    yield from reader.skip(BLANKS)
    return (yield from reader.take_while(_NAME_CHARACTER, _MAX_NAME_LENGTH))


def write_name(name: str) -> str:
    """Raises UnenforceableTool if `read_name` could not read it back."""
    for char in name:
        if not _NAME_CHARACTER.match(char):
            raise UnenforceableTool(f"this model cannot write the {char!r} in the name {name!r}")
    return literal(name)


class NamedCalls(ToolFormat):
    """After the opening come calls, each a head with the name and then arguments, and a closing.

    The arguments are a JSON object, unless a format reads them otherwise. An opening that no head
    follows is content.
    """

    closing: ClassVar[str] = ""
    call_closing: ClassVar[str] = ""

    @abstractmethod
    def _read_head(self, reader: ReplyReader) -> Reading[str]:
        """Reads up to a call's arguments. Returns the tool's name, or "" if this is no call."""

    def read_calls(self, reader: ReplyReader, lead: str) -> Reading[str]:
        called = False
        while name := (yield from reader.attempt(self._read_head(reader))):
            reader.begin_call(name)
            yield from self._read_arguments(reader, name)
            yield from reader.opens(self.call_closing)
            called = True
            if not self.closing:  # the next call has an opening of its own
                break
        if not called:
            return lead
        yield from reader.opens(self.closing)
        yield from reader.skip(BLANKS)
        return ""

    def _read_arguments(self, reader: ReplyReader, name: str) -> Reading[None]:
        yield from read_json_arguments(reader, self.call_closing, self.closing, self.opening)


def read_json_arguments(reader: ReplyReader, *ends: str) -> Reading[None]:
    """Streams what stands before one of the `ends`: a JSON object, if the model writes well."""
    yield from reader.skip(BLANKS)
    if (yield from reader.sees("{")):
        yield from reader.copy_json(reader.add_arguments, *ends)
        yield from reader.skip(BLANKS + "}")
    elif (yield from reader.sees(*ends)):
        reader.add_arguments("{}")
    else:
        end = yield from reader.copy_until(reader.add_arguments, list(filter(None, ends)))
        reader.put_back(end)
