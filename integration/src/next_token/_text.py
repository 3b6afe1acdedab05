"""Reading text, however it was saved, as UTF-8 bytes with Unix line ends."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CONTROL = re.compile(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_SAMPLE_CHARACTERS = 1 << 16


class TextError(ValueError):
    """The text cannot be used. The message is one line, for the person at the terminal."""


def read_text(paths: Sequence[Path]) -> bytes:
    """The files one after another, or with none Python's language reference."""
    return b"".join(map(_read_file, paths)) if paths else _language_reference()


def _language_reference() -> bytes:
    """The topics quote each other at length, and a repeat would leak into the held-out part."""
    paragraphs = (p.strip("\n") for topic in topics.values() for p in topic.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()


def _read_file(path: Path) -> bytes:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    text = _decode(path, raw)
    if not text:
        raise TextError(f"{path} is empty; expected text")
    if _is_binary(text):
        raise TextError(f"{path} holds binary data; expected text")
    return text.encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _decode(path: Path, raw: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    encoding = encoding or _unmarked_utf16(raw[:_SAMPLE_CHARACTERS])
    try:
        return raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        offset = error.start
    # Windows-1252 accepts nearly anything, and would garble UTF-8 that is merely damaged.
    if encoding is None and not _is_mostly_utf8(raw):
        try:
            text = raw.decode("cp1252")
        except UnicodeDecodeError:
            raise TextError(
                f"{path} holds binary data; expected text in UTF-8, UTF-16 or Windows-1252"
            ) from None
        # Western text has an accent here and there; another alphabet's code page is all high bytes.
        if _is_binary(text) or 3 * _count_non_ascii(text) < len(text):
            return text
        raise TextError(f"{path} is in an unknown 8-bit encoding; save it again as UTF-8")
    name = (encoding or "utf-8").removesuffix("-sig").upper()
    raise TextError(f"{path} is not valid {name} at byte {offset}; save it again as UTF-8")


def _is_binary(text: str) -> bool:
    sample = text[:_SAMPLE_CHARACTERS]
    return "\0" in text or len(_CONTROL.findall(sample)) > len(sample) / 100


def _unmarked_utf16(start: bytes) -> str | None:
    """In UTF-16 every ASCII character has a zero byte, always on the same side."""
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 20 and min(even, odd) < max(even, odd) / 10:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _is_mostly_utf8(raw: bytes) -> bool:
    text = raw.decode(errors="replace")
    broken = text.count("\ufffd")
    return _count_non_ascii(text) - broken > broken


def _count_non_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))
