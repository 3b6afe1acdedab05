"""Whose time a retry is counted against, and when a connection is given up."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import param_store as ps
from param_store._connection import link
from param_store._connection.stream import EndedError
from param_store._protocol import grpc_wire
from param_store._protocol.grpc_wire import grpc


def test_waiting_for_a_busy_shard_does_not_use_up_anothers_timeout(serve, monkeypatch):
    def call(self, *arguments, **options):
        if not (codes := failures[self.address]):
            return call_on_stream(self, *arguments, **options)

        code = codes.pop()

        def fail():
            raise EndedError(code, "as the test says")

        return fail

    addresses = [serve(f"--shard={index}", "--num-shards=2").address for index in range(2)]
    # A retry pauses for up to 0.1 s, so the second shard is busy for over two seconds.
    failures = dict(
        zip(addresses, [[grpc.StatusCode.UNAVAILABLE], [grpc_wire.BUSY] * 25], strict=True)
    )
    with ps.connect(addresses, timeout=2) as store:
        table, call_on_stream = (
            store.table("t", 1, ps.optim.SGD(1), "zeros"),
            link.Link.call_on_stream,
        )
        monkeypatch.setattr(link.Link, "call_on_stream", call)
        table.push(range(9), [[1]] * 9)
        assert not any(failures.values())
        assert (table.pull(range(9)).unique(), table.step) == (-1, 1)


@contextlib.contextmanager
def proxy_to(port):
    """Gives its address, and a function after which the connections so far carry nothing."""

    def carry(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if source not in silent:
                    target.sendall(data)

    def accept():
        with contextlib.suppress(OSError):
            while not done.is_set():
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                sockets.extend((near, far))
                pool.submit(carry, near, far)
                pool.submit(carry, far, near)

    sockets, silent, done = [], [], threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(32) as pool:
        accepting = pool.submit(accept)
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}", lambda: silent.extend(sockets)
        finally:
            done.set()
            socket.create_connection(listener.getsockname()).close()
            accepting.result()
            for own in sockets:
                with contextlib.suppress(OSError):
                    own.shutdown(socket.SHUT_RDWR)
                own.close()


def test_a_connection_that_went_silent_costs_one_call(serve):
    with proxy_to(serve().port) as (address, silence), ps.connect([address], timeout=2) as store:
        table = store.table("t", 1, initializer=3)
        silence()
        with pytest.raises(ConnectionError, match="unreachable"):
            table.pull(1)
        assert table.pull(1) == 3
