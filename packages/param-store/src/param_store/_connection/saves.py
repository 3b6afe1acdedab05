"""`store.save`: fixing every shard's instant, and then writing while training goes on."""

import _thread
import contextlib
import itertools
import threading
from collections.abc import Generator
from concurrent.futures import Future
from functools import partial
from pathlib import Path

from param_store._base.interrupts import Errand, ensure
from param_store._connection.agreement import Agreement
from param_store._connection.client import Client
from param_store._connection.save_load import Warn
from param_store._connection.session import through_restarts
from param_store._protocol.message import Message
from param_store._shard import chain, checkpoint


class _Save:
    """`begin` while the client's changes wait, `accept`, `finish`, and in any case `close`."""

    def __init__(self, client: Client, path: Path, base: Path | None) -> None:
        path = path.resolve()  # the program may change directory, or move a symlink
        self._client, self._base = client, None if base is None else _open_base(base, path)
        self._writer = checkpoint.Writer(path)
        self._dumps: list[Generator[Message, None, None]] = []
        self._firsts: list[Message] = []

    def begin(self) -> None:
        self._writer.begin()
        # A shard's `latest` is about to be replaced, so nothing may lean on it.
        if (base := self._base) is not None and "history" not in base.shards[0]:
            self._open(base.save_id)
            layout = [(shard, len(self._firsts)) for shard in self._client.shards]
            if base.links[0].layout == layout and all("patched" in m.header for m in self._firsts):
                self._writer.base = base
        if self._writer.base is None:
            self._open(None)

    def _open(self, base_id: str | None) -> None:
        self._close_dumps()
        save_id, shards = self._writer.save_id, self._client.shards
        self._dumps = [self._client.dump(shard, save=save_id, base=base_id) for shard in shards]
        self._firsts = [next(dump) for dump in self._dumps]

    def accept(self, agreement: Agreement, warn: Warn) -> None:
        agreement.check([first.header for first in self._firsts], are_dumps=True)
        if self._base is not None and self._writer.base is None:
            warn(
                f"{self._writer.path} will be a full save, since the shards cannot compare their "
                f"rows with {self._base.path}. It is not a recent save() of this store, or a load "
                "or a restart came after it, or a shard runs an older release"
            )

    def finish(self) -> None:
        for first, dump in zip(self._firsts, self._dumps, strict=True):
            first.header.pop("provenance", None)
            self._writer.add(itertools.chain([first], dump))
        self._writer.prepare()
        if (base := self._writer.base) and chain.Reader(base.path).save_id != base.save_id:
            raise ValueError(f"the base {base.path} was replaced during the save")
        self._writer.commit()

    def close(self) -> None:
        ensure(self._close_dumps, self._writer.close)

    def _close_dumps(self) -> None:
        for dump in self._dumps:
            dump.close()


def _open_base(base: Path, path: Path) -> chain.Reader:
    reader = chain.Reader(base.resolve())
    for link in reader.links:
        if path.exists() and path.samefile(link.file.parent):
            raise ValueError(
                f"path must not be the base or an earlier link of its chain, got {path}, which "
                f"{base} needs; save to a new directory"
            )
        for file in link.files():
            chain.require_whole(file)
    return reader


def save(client: Client, path: Path, base: Path | None, warn: Warn) -> None:
    def write(job: _Save) -> None:
        # The client's own changes wait, so that none of them lands between two shards' instants.
        with client.changing:
            client.settle()
            client.uninterrupted(job.begin)
        job.accept(agreement, warn)
        client.uninterrupted(job.finish)

    def attempt() -> None:
        job = _Save(client, path, base)
        ensure(partial(write, job), job.close)

    agreement = Agreement(client)
    with client.saving:
        client.await_save()
        agreement.reach(partial(through_restarts, attempt))


def start(client: Client, path: Path, base: Path | None, warn: Warn) -> "Future[None]":
    """Returns once the instant is fixed. What fails before that is raised here."""
    if not threading.main_thread().is_alive():  # an exiting program waits for no new thread
        save(client, path, base, warn)
        future: Future[None] = Future()
        future.set_result(None)
        return future
    agreement = Agreement(client)
    with client.saving:
        return agreement.reach(partial(_start, client, path, base, warn, agreement))


def _start(
    client: Client, path: Path, base: Path | None, warn: Warn, agreement: Agreement
) -> "Future[None]":
    client.await_save()
    future: Future[None] = Future()
    job = _Save(client, path, base)
    future.set_running_or_notify_cancel()
    ended = Errand(lambda: None)  # Ctrl-C could leave the future's own lock held
    future.add_done_callback(lambda _: ended.run())
    # The thread opens the dumps too, on channels that an interrupt of this one cannot reach.
    beginning, verdict = Errand(job.begin), _thread.allocate_lock()
    accepted: list[bool] = []

    def write() -> None:
        beginning.run()
        verdict.acquire()
        if accepted:
            job.finish()

    def run() -> None:
        try:
            ensure(write, job.close)
        except BaseException as error:
            try:
                with contextlib.suppress(Warning):  # a filter's error would reach nobody here
                    warn(f"the save to {path} failed: {type(error).__name__}: {error}")
            finally:
                future.set_exception(error)
        else:
            future.set_result(None)

    def begin() -> None:
        with client.changing:
            client.settle()
            # Not a daemon, so the program's exit waits for it.
            threading.Thread(target=run, name="param-store save", daemon=False).start()
            client.pending_save = ended
            client.uninterrupted(beginning.result)
        job.accept(agreement, warn)
        accepted.append(True)

    def decide() -> None:
        with contextlib.suppress(RuntimeError):  # `ensure` may call this twice
            verdict.release()

    verdict.acquire()
    try:
        ensure(begin, decide)
    except Exception:
        if client.pending_save is ended:  # a shard of release 0.1 is silent until its dump ends
            ended.wait()
        raise
    return future
