"""The error that a user can mend."""


class InputError(ValueError):
    """A mistake in a file, a flag or a run folder.

    The message is one line: what was expected, what came and what to do. Commands print it
    without a traceback.
    """
