"""The error of a run that went wrong through no mistake of the user's."""


class RunError(Exception):
    """The command exits with 1, where a user's mistake exits with 2."""
