"""Users' words as text that any terminal shows, and obeys nothing in."""

import io
from collections.abc import Callable

from rich.console import Console
from rich.text import Text


def printable(words: str) -> str:
    """With a space for each line break, escape code or other character that has no shape."""
    return "".join(character if character.isprintable() else " " for character in words)


def console_text(words: str, style: str, console: Console) -> Text:
    """No markup, no escape codes, and nothing that the console's stream cannot encode."""
    encoded = printable(words).encode(console.encoding, "backslashreplace")
    return Text(encoded.decode(console.encoding), style)


def as_text(show: Callable[[Console], None]) -> str:
    """What `show` prints, as plain text."""
    text = io.StringIO()
    show(Console(file=text, color_system=None, force_jupyter=False))
    return text.getvalue().strip("\n")
