"""The one exception for a file that cannot be used."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, ambiguous, or in a format that Kitchen lacks."""
