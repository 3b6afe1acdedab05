"""What a shard process says about itself, through the logger "param_store"."""

import contextlib
import logging
import os
import queue
import threading
import time

_MAX_WAITING_LINES = 1000
_LAST_WORDS_S = 2.0  # how long a stopping shard waits for stderr to take its lines
_REPEAT_S = 10.0
_MAX_KINDS = 20  # of refusal in that time

_logger = logging.getLogger("param_store")


class Reports(logging.Handler):
    """Sends the log to stderr from `start` on, unless the process has its own handlers.

    A thread does the writing, so a pipe that nobody reads loses lines and never stalls the shard.
    """

    def __init__(self, shard: int) -> None:
        super().__init__()
        form = f"%(asctime)s param-store shard {shard} %(levelname)s: %(message)s"
        self.setFormatter(logging.Formatter(form))
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="param-store-log", daemon=True)
        self._logger_level = _logger.level
        _logger.setLevel(_logger.level or logging.INFO)
        if not _logger.hasHandlers():
            _logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() < _MAX_WAITING_LINES:
            with contextlib.suppress(MemoryError):
                self._lines.put(f"{self.format(record)}\n")

    def start(self) -> None:
        if self._writer.ident is None:
            self._writer.start()

    def _write(self) -> None:
        while line := self._lines.get():
            with contextlib.suppress(OSError, MemoryError):  # stderr may be on the full disk
                os.write(2, line.encode(errors="replace"))

    def close(self) -> None:
        _logger.removeHandler(self)
        _logger.setLevel(self._logger_level)
        self._lines.put("")
        self.start()
        self._writer.join(_LAST_WORDS_S)
        super().close()


class Refusals:
    """Logs refused calls, but not so often that a client in a loop could fill a disk."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._recent: set[str] = set()
        self._since, self._unsaid = time.monotonic(), 0

    def report(self, method: str, host: str, code: str, detail: str) -> None:
        line = f"refused {method} from {host} with {code}: {' '.join(detail.split())}"
        with self._lock:
            if (now := time.monotonic()) - self._since >= _REPEAT_S:
                if self._unsaid:
                    _logger.warning("refused %d more calls", self._unsaid)
                self._recent, self._since, self._unsaid = set(), now, 0
            if line in self._recent or len(self._recent) >= _MAX_KINDS:
                self._unsaid += 1
            else:
                self._recent.add(line)
                _logger.warning("%s", line)
