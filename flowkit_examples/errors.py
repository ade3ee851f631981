"""The errors that a command reports in one line, without a traceback."""


class InputError(ValueError):
    """A mistake in a file, a flag or a run folder.

    The message is one line: what was expected, what came and what to do. Commands print it
    without a traceback.
    """


class NotFiniteError(FloatingPointError):
    """A term of the loss, or the gradient, became NaN or infinite."""


class Interrupted(KeyboardInterrupt):
    """Training was asked to stop, and has saved a checkpoint."""
