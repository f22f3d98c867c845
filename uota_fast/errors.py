"""The error that users are meant to read."""


class UotaError(Exception):
    """A problem that the user can fix. The message is one sentence with the cause and the remedy."""
