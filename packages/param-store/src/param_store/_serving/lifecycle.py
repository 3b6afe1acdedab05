"""The life of a shard process: restore, serve, save now and then, and save at the end."""

import argparse
import contextlib
import ctypes
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent import futures

from param_store._base.optimizers import real
from param_store._elasticdl.pserver import Pserver, parse_optimizer
from param_store._protocol import grpc_wire
from param_store._serving.grpc_server import Server, is_loopback, server_credentials
from param_store._serving.metrics import Metrics
from param_store._serving.reports import Reports
from param_store._shard.engine import Engine
from param_store._shard.handler import Handler
from param_store._shard.saving import save_latest
from spec_core.checks import integer

_TICK_S = 0.05
_PATIENCE_S = 0.25  # after this, a call that waits for the engine tells its client to ask again
_GRACE_S = 0.25  # short, since an idle client uses all of it and a cut call is retried
_FROZEN_AFTER_S = 1.5
_RETRY_SAVE_S = 10.0
_MALLOC_SETTINGS = {-3: 2**23, -1: 2**25}  # glibc's M_MMAP_THRESHOLD and M_TRIM_THRESHOLD

_logger = logging.getLogger("param_store")


def serve(flags: argparse.Namespace) -> None:
    """Runs a shard as this whole process, until a signal comes or the parent has gone."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: signals.append(received))

    def stopping() -> bool:
        # A pipe would not show the parent's death, since the workers that it forks hold it open.
        return bool(signals) or flags.parent_pid not in (None, os.getppid())

    def announce(text: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # whoever started us has gone already
            os.write(sys.stdout.fileno(), text.encode())

    run_shard(flags, grpc_wire.check_token(None), stopping=stopping, on_ready=announce)


def run_shard(
    flags: argparse.Namespace,
    token: str | None,
    *,
    stopping: Callable[[], bool],
    on_ready: Callable[[str], None],
    on_listening: Callable[[str], None] = lambda address: None,
) -> None:
    """`on_listening` gets the address before the restore, and `on_ready` lines to show after it."""
    _check(flags, token)
    _keep_freed_memory()
    tls = server_credentials(flags.tls_cert, flags.tls_key, flags.tls_ca)
    optimizer = parse_optimizer(flags.opt_type, flags.opt_args)
    # A program that starts its own shards knows when they come and go, and shares its stderr.
    level = logging.INFO if flags.parent_pid is None else logging.DEBUG
    with contextlib.ExitStack() as stack:
        reports = stack.enter_context(contextlib.closing(Reports(flags.shard)))
        engine = stack.enter_context(contextlib.closing(Engine(flags.shard, flags.num_shards)))
        handler = stack.enter_context(contextlib.closing(Handler(engine, _PATIENCE_S, optimizer)))
        pserver = Pserver(
            engine,
            optimizer,
            use_async=flags.use_async,
            grads_to_wait=flags.grads_to_wait,
            version_tolerance=flags.sync_version_tolerance,
            modulate=flags.lr_staleness_modulation,
        )
        metrics = Metrics(engine)
        where = {"host": flags.host, "port": flags.port}
        server = Server(handler, pserver, metrics, token=token, tls=tls, **where)
        try:
            on_listening(server.address)
            _logger.log(level, "started on %s, %s", server.address, _setup(flags, token))
            lines = [f"listening on {server.address}"]
            if flags.metrics_port is not None:
                port = metrics.serve(flags.host, flags.metrics_port)
                lines.append(f"metrics on {server.address.rpartition(':')[0]}:{port}")
            if flags.directory is not None:
                engine.open(flags.directory, durable=flags.durable, sync_each=flags.sync_every == 0)
            server.set_serving(True)
            on_ready("".join(f"{line}\n" for line in lines))
            reports.start()  # only now, so that the address comes first even with 2>&1
            _keep_house(engine, handler, metrics, flags, stopping)
        finally:
            ended = server.stop(_GRACE_S)
            stack.callback(ended.wait)
        # A frozen client keeps its call open for longer than a scheduler waits before it kills.
        if not ended.wait(_FROZEN_AFTER_S):
            engine.saving.run(lambda: engine.run(engine.save))
            ended.wait()
        engine.saving.run(lambda: engine.run(engine.save))
        _logger.log(level, "stopped with %s", engine.state.summary())


def _setup(flags: argparse.Namespace, token: str | None) -> str:
    kept = "in memory only" if flags.directory is None else f"saving to {flags.directory}"
    options = {"a log": flags.durable, "a token": token is not None, "TLS": flags.tls_cert}
    return (
        f"as shard {flags.shard} of {flags.num_shards} in process {os.getpid()}, {kept}"
        + "".join(f", with {name}" for name, is_on in options.items() if is_on)
    )


def _check(flags: argparse.Namespace, token: str | None) -> None:
    """Refuses bad flags before anything is opened."""
    if not is_loopback(flags.host) and token is None and not flags.insecure:
        raise ValueError(
            f"--host {flags.host} lets other machines in, so set {grpc_wire.TOKEN_VARIABLE}, "
            "or pass --insecure to serve anyone"
        )
    integer(flags.port, "--port", 0, 65535)
    integer(flags.metrics_port or 0, "--metrics-port", 0, 65535)
    integer(flags.num_shards, "--num-shards", 1, 2**16)
    integer(flags.shard, "--shard", 0, flags.num_shards - 1)
    integer(flags.grads_to_wait, "--grads-to-wait", 1, 2**63 - 1)
    integer(flags.sync_version_tolerance, "--sync-version-tolerance", 0, 2**63 - 1)
    if flags.directory is None and (flags.durable or flags.save_every is not None):
        raise ValueError("--durable and --save-every need --directory")
    if flags.sync_every is not None and not flags.durable:
        raise ValueError("--sync-every needs --durable")
    flags.save_every = 600.0 if flags.save_every is None else flags.save_every
    flags.sync_every = 1.0 if flags.sync_every is None else flags.sync_every
    real(flags.save_every, "--save-every", low=0.01)
    real(flags.sync_every, "--sync-every")


def _keep_freed_memory() -> None:
    """Otherwise each call's buffers go back to the system, and the next faults them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for parameter, size in _MALLOC_SETTINGS.items():
            mallopt(parameter, size)


def _keep_house(
    engine: Engine,
    handler: Handler,
    metrics: Metrics,
    flags: argparse.Namespace,
    stopping: Callable[[], bool],
) -> None:
    def attempt(chore: Callable[[], None], what: str) -> bool:
        """No failure ends the shard, whose memory may hold the only copy of its rows."""
        try:
            chore()
        except Exception as error:
            with contextlib.suppress(MemoryError):
                _logger.error("could not %s: %s: %s", what, type(error).__name__, error)
            return False
        return True

    saved = synced = time.monotonic()

    def sync_if_due() -> None:
        nonlocal synced
        if (now := time.monotonic()) - synced >= flags.sync_every:
            synced = now
            metrics.failed_saves += not attempt(engine.sync, "sync the log, and will save instead")

    def save() -> None:
        """On another thread, since the changes that come meanwhile need their syncs."""
        saving = saver.submit(save_latest, engine)
        while not futures.wait([saving], _TICK_S).done:
            sync_if_due()
        saving.result()

    next_try = 0.0
    saver = futures.ThreadPoolExecutor(1, "param-store saver")
    saver.submit(int)  # starts its thread now, while there is memory for one
    while not stopping():
        time.sleep(_TICK_S)
        sync_if_due()
        now = time.monotonic()
        if now >= next_try and (now - saved >= flags.save_every or engine.needs_save()):
            if attempt(save, "save, and will retry"):
                saved = time.monotonic()
            else:
                metrics.failed_saves += 1
                next_try = time.monotonic() + _RETRY_SAVE_S
        attempt(handler.drop_abandoned, "drop an abandoned load or checkpoint")
    saver.shutdown()
