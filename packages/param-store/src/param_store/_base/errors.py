"""The exceptions that no built-in one stands for, and how to warn."""

import sys
import warnings


class DataLossError(RuntimeError):
    """A shard restarted without changes that this client had seen."""


class BusyError(Exception):
    """A shard is saving or restoring. Nothing was done, and the client asks again."""


class BrokenDumpError(ConnectionError):
    """A shard went away during a dump. A new one may be tried for `patience_s`."""

    patience_s = 0.0


def message_of(error: BaseException) -> str:
    """The text of `error`, without the quotes that KeyError adds."""
    return str(error.args[0] if isinstance(error, KeyError) and error.args else error)


def warn(text: str) -> None:
    """Points to the user's line: the first outside this package and torch, which calls layers."""
    level, frame = 1, sys._getframe()
    ours = "param_store", "torch"
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ours:
        level, frame = level + 1, frame.f_back
    warnings.warn(text, RuntimeWarning, stacklevel=level)
