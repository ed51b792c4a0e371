"""The one exception for a file that cannot be used, and a safe way to show what a file says."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, ambiguous, or in a format that Kitchen lacks."""

    def __str__(self) -> str:
        return printable(super().__str__())


class RefusedError(Exception):
    """Why one layer cannot be read. The reader collects these, and adds the layer's name."""


def printable(text: str) -> str:
    """Names come from a file, so their control characters are escaped."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
