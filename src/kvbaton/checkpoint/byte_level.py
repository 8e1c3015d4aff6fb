"""How a byte-level tokenizer.json spells bytes, since JSON holds only text."""

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))

# Printable bytes stand for themselves, and the others are spelled from U+0100 up.
CHARACTER_OF_BYTE = {byte: chr(byte) for byte in _PRINTABLE}
CHARACTER_OF_BYTE |= {byte: chr(0x100 + index) for index, byte in enumerate(_OTHERS)}
BYTE_OF_CHARACTER = {character: byte for byte, character in CHARACTER_OF_BYTE.items()}
