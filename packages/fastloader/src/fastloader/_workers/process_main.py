"""The life of a worker process.

It reads `Begin` messages and tasks `(ticket, seed, freed slots, index)`, and answers each task, in
order, with `(ticket, parcel, mark, seconds of work, seconds of those in fetching, shortage)`. The
parcel is None at the end of a stream. It leaves when the channel closes, and is killed when its
lifeline does.
"""

import contextlib
import faulthandler
import fcntl
import gc
import os
import signal
import socket
import threading
from time import perf_counter
from typing import Any, NamedTuple

import torch

from fastloader._base import compat, seeds
from fastloader._batches import collation
from fastloader._batches.fetch import MapFetcher, StreamFetcher
from fastloader._memory.parcels import Packer, Parcel, unpack
from fastloader._memory.shared_files import Descriptor, SharedFile
from fastloader._memory.slots import SlotWriter
from fastloader._position.epoch_listener import tell_epoch
from fastloader._workers.channel import Channel
from fastloader._workers.failure import Failure
from fastloader._workers.pool import Begin
from fastloader._workers.shipping import Shipment

STACK_SIGNAL = signal.SIGURG  # ignored by default, so it is harmless to a worker still starting


class Ends(NamedTuple):
    """The worker's ends of its links to the parent."""

    channel: socket.socket
    lifeline: Descriptor  # never written: it closes when the parent dies
    stacks: Descriptor  # for faulthandler
    file: SharedFile | None


def main(shipment: Shipment, number: int, base_seed: int, ends: Ends) -> None:
    gc.freeze()  # a forked worker must not finalise the parent's garbage, nor dirty its pages
    _set_signals(ends.stacks.fd)
    _die_with_parent(ends.lifeline.fd)
    torch.set_num_threads(1)
    worker = _Worker(shipment, number, base_seed, ends.file)
    channel = Channel(ends.channel, blocking=True)
    with contextlib.suppress(ConnectionError):
        while True:
            for message in channel.receive():
                if type(message) is Begin:
                    worker.begin(message)
                else:
                    channel.send(worker.answer(*message))


class _Worker:
    _fetcher: MapFetcher | StreamFetcher

    def __init__(
        self, shipment: Shipment, number: int, base_seed: int, file: SharedFile | None
    ) -> None:
        self._number = number
        self._slots = SlotWriter(file) if file else None
        self._packer = Packer(self._slots)
        self._broken: Failure | None = None  # by a failed start, for good
        self._failure: Failure | None = None  # the answer to every task of this epoch
        self._stream: StreamFetcher | None = None
        try:
            job = self._job = shipment.open()
            seeds.seed_worker(base_seed, number)
            self._publish(base_seed)
            if job.worker_init_fn is not None:
                job.worker_init_fn(number)
            cast = not job.seeded  # seeded batches must not depend on there being workers
            self._collate = collation.accelerated(job.collate_fn, self._packer.empty, cast=cast)
            collation.replace_stock_rules(cast=cast)
            self._fetcher = MapFetcher(job, self._packer.empty, self._collate)
        except Exception as error:
            self._broken = self._failure = self._describe(error)

    def begin(self, message: Begin) -> None:
        if self._broken:
            return
        unread = self._stream is not None and self._stream.unread
        job, self._failure, self._stream = self._job, None, None
        try:
            if message.epoch is not None:
                tell_epoch(job.dataset, message.epoch)
            if job.iterable:
                seed = message.seed
                if seed is not None:
                    self._publish(seed)
                    seed = seeds.derive(seed, self._number)
                self._fetcher = self._stream = StreamFetcher(
                    job, message.start, seed, self._collate, unread=unread
                )
        except Exception as error:
            self._failure = self._describe(error)

    def answer(self, ticket: int, seed: int | None, freed: list[int], index: Parcel) -> Any:
        started, packer = perf_counter(), self._packer
        if self._slots:
            self._slots.free(freed)
        packer.start()
        parcel: Parcel | None
        fetch_s = 0.0
        try:
            if seed is not None:
                seeds.reseed(seed)
            indices, fetching = unpack(index), perf_counter()
            value = self._failure or self._fetcher.fetch(indices)
            fetch_s = perf_counter() - fetching
            parcel = packer.finish(value)
        except Exception as error:
            if self._stream and isinstance(error, StopIteration):
                parcel = None
            else:
                packer.start()
                parcel = packer.finish(self._describe(error))
        mark = tuple(self._stream.mark()) if self._stream else None
        shortage, packer.shortage = packer.shortage, None
        return ticket, parcel, mark, perf_counter() - started, fetch_s, shortage

    def _publish(self, base_seed: int) -> None:
        job, number = self._job, self._number
        compat.publish_worker_info(
            id=number, num_workers=job.num_workers, seed=base_seed + number, dataset=job.dataset
        )

    def _describe(self, error: Exception) -> Failure:
        return Failure.of(error, f"in DataLoader worker process {self._number}", picklable=True)


def _set_signals(stacks: int) -> None:
    signal.set_wakeup_fd(-1)
    # Ctrl-C is the parent's to report. Unlike SIG_IGN, a handler is not passed on to subprocesses.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.siginterrupt(signal.SIGINT, False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    os.set_blocking(stacks, False)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stacks, all_threads=False)


def _die_with_parent(lifeline: int) -> None:
    """Works even in a stuck sample. PR_SET_PDEATHSIG would fire when the parent *thread* ends."""
    if hasattr(fcntl, "F_SETSIG"):  # the kernel does it, so no GIL is needed
        with contextlib.suppress(OSError):
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {STACK_SIGNAL})
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, name="fastloader-lifeline", daemon=True).start()
