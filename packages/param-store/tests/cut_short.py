"""Calls that are cut short: by an exception at some line, or by the death of their client."""

import linecache
from pathlib import Path

import param_store as ps
from helpers import traced
from spec_core import files

SOURCE = str(Path(ps.__file__).parent), files.__file__
# Their lines only compute, and would multiply the runs.
PURE = ("optimizers.py", "settings.py", "random.py", "message.py", "requests.py", "tensors.py")


class Fault:
    """Raises `error` in place of the n-th line of ours that this thread runs."""

    def __init__(self, error, n):
        self.error, self.left, self.where = error, n, None
        self.entered = set()

    def run(self, work):
        """Returns what `work` raised, which keeps its frames alive as an `except` block does."""
        try:
            with traced(self.call):
                work()
        except self.error as error:
            return error
        return None

    def call(self, frame, *_):
        name = frame.f_code.co_filename
        return self.line if name.startswith(SOURCE) and not name.endswith(PURE) else None

    def line(self, frame, event, _):
        where = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and linecache.getline(*where).lstrip().startswith("with "):
            # The line comes again as the block ends, where Python neither allocates nor signals.
            self.entered ^= {key := (id(frame), where)}
            if key not in self.entered:
                return self.line
        if event == "line":
            self.left -= 1
            if self.left < 0:
                self.where = where
                raise self.error
        return self.line


class Killed(Exception):
    pass


def die_before(monkeypatch, store, kind, shard=0):
    """The client sends nothing after its first request or action of that kind for that shard.

    Other shards in that same call still get their parts.
    """
    call, dead = store._client.transport.call, []

    def dying(requests, **options):
        operation = requests[shard].operation if shard in requests else None
        if dead:
            return {index: Killed() for index in requests}
        if not any(isinstance(x, kind) for x in (operation, *getattr(operation, "actions", ()))):
            return call(requests, **options)
        dead.append(True)
        others = {index: request for index, request in requests.items() if index != shard}
        return call(others, **options) | {shard: Killed()}

    monkeypatch.setattr(store._client.transport, "call", dying)
