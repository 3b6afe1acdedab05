"""The parent's handle on one worker process."""

import contextlib
import os
import select
import signal
import socket
import weakref
from collections.abc import Iterator
from typing import Any

from fastloader._batches.fetch import Job
from fastloader._memory.shared_files import Descriptor, SharedFile
from fastloader._memory.slots import SlotReader
from fastloader._workers import process_main
from fastloader._workers.channel import Channel
from fastloader._workers.shipping import Shipment
from spec_core.locks import Lock

_STACK_WAIT_MS = 500
_STACK_PAUSE_MS = 50  # faulthandler writes a stack in many pieces
_EXIT_WAIT_S = 0.1
_KILL_WAIT_S = 5.0

_handles: "weakref.WeakSet[WorkerProcess]" = weakref.WeakSet()
_starting = Lock()  # one worker must not inherit the ends meant for another


def _disown_after_fork() -> None:
    """Only the parent may hold its ends, or their closing would never reach the workers."""
    global _starting
    _starting = Lock()
    for handle in list(_handles):
        handle.close_links()


os.register_at_fork(after_in_child=_disown_after_fork)


class WorkerProcess:
    def __init__(
        self, context: Any, job: Job, number: int, base_seed: int, max_lent: int | None
    ) -> None:
        """Starts the worker. It has slots unless `max_lent` is None."""
        self.number = number
        self.slots: SlotReader | None = None
        self._file: SharedFile | None = None
        file = _starting.run(self._start, context, job, base_seed, max_lent is not None)
        if file and max_lent is not None:
            self.slots = SlotReader(file, max_lent)
        self.pid: int = self._process.pid

    def _start(self, context: Any, job: Job, base_seed: int, shares: bool) -> SharedFile | None:
        with contextlib.ExitStack() as theirs:
            near, far = socket.socketpair()
            theirs.callback(far.close)
            self.channel = Channel(near, blocking=False)
            lifeline, self._lifeline = map(Descriptor, os.pipe())
            self._stacks, stacks = map(Descriptor, os.pipe())
            theirs.callback(lifeline.close)
            theirs.callback(stacks.close)
            _handles.add(self)
            try:
                file = SharedFile() if shares else None
                ends = process_main.Ends(far, lifeline, stacks, file)
                self._process = context.Process(
                    target=process_main.main,
                    args=(Shipment(job), self.number, base_seed, ends),
                    name=f"fastloader-{self.number}",
                    daemon=True,
                )
                with _interrupts_held(context.get_start_method()):
                    self._process.start()
            except BaseException:
                self.close_links()
                raise
            self._file = file  # only now, so that the worker itself keeps it open
        return file

    def is_alive(self) -> bool:
        return self._process.exitcode is None

    def stack(self) -> str:
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, process_main.STACK_SIGNAL)
        return self._read_stack(_STACK_WAIT_MS)

    def obituary(self) -> str:
        """Says how the worker died, once its channel has closed."""
        self._process.join(_EXIT_WAIT_S)
        code = self._process.exitcode
        if code is None:
            cause = "it closed its channel"
        elif code >= 0:
            cause = f"exit code {code}"
        else:
            names = {member.value: member.name for member in signal.Signals}
            cause = f"killed by {names.get(-code, f'signal {-code}')}"
            if -code == signal.SIGKILL:
                cause += ", which often means that the machine ran out of memory"
        stack = "" if code is None else self._read_stack(0)
        return (
            f"DataLoader worker {self.number} (pid {self.pid}) exited unexpectedly: {cause}."
            f"\n{stack}".rstrip()
        )

    def kill(self) -> None:
        self._process.kill()

    def stop(self, grace_s: float) -> None:
        """Lets the worker leave within `grace_s`, then kills it, and frees what it used."""
        self.channel.socket.close()
        try:
            self._process.join(grace_s)
        finally:
            self.kill()
            self._process.join(_KILL_WAIT_S)
            if self.slots:
                self.slots.close()
            self.close_links()
            if not self.is_alive():
                self._process.close()

    def close_links(self) -> None:
        _handles.discard(self)
        self.channel.socket.close()
        self._lifeline.close()
        self._stacks.close()
        if self._file:
            self._file.descriptor.close()
        self.slots = None

    def _read_stack(self, wait_ms: int) -> str:
        poller, text = select.poll(), b""
        poller.register(self._stacks.fd, select.POLLIN)
        while poller.poll(wait_ms) and (piece := os.read(self._stacks.fd, 1 << 16)):
            text += piece
            wait_ms = min(wait_ms, _STACK_PAUSE_MS)
        return text.decode(errors="replace")


@contextlib.contextmanager
def _interrupts_held(method: str) -> Iterator[None]:
    """A new worker inherits the mask, so Ctrl-C cannot reach it before its handler is set."""
    # A fork server would hand the mask on to other people's processes as well.
    held = set() if method == "forkserver" else {signal.SIGINT}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
