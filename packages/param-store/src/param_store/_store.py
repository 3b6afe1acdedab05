"""`connect`, and the store that it returns."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, Self, overload

import numpy as np
import torch

from param_store._base.errors import warn
from param_store._base.optimizers import RowOptimizer, optimizer_from_json, real
from param_store._base.settings import DISTRIBUTIONS, Settings, check_name, dense_dim
from param_store._connection import (
    descriptions,
    housekeeping,
    save_load,
    saves,
    snapshots,
)
from param_store._connection.client import Client
from param_store._connection.grpc_transport import GrpcTransport
from param_store._connection.link import PathLike, credentials
from param_store._connection.transport import LocalTransport, Transport
from param_store._elasticdl import checkpoint as elasticdl_checkpoint
from param_store._torch import tensors
from param_store._torch.handles import Dense, Table
from spec_core import dtype_info


def connect(
    addresses: Sequence[str] | str | None = None,
    *,
    token: str | None = None,
    timeout: float = 30.0,
    read_only: bool = False,
    tls_ca: PathLike | None = None,
    tls_cert: PathLike | None = None,
    tls_key: PathLike | None = None,
) -> "Store":
    """A new store in this process, or with `addresses` the one on those shards, in order.

    `timeout` is how many seconds a shard may stay unreachable before a call fails.
    """
    timeout = real(timeout, "timeout", low=1e-3, below=1e8)
    transport: Transport
    if addresses is None:
        if read_only or any(option is not None for option in (token, tls_ca, tls_cert, tls_key)):
            raise ValueError("token, read_only and the tls options need addresses, got none")
        transport = LocalTransport()
    else:
        addresses = [addresses] if isinstance(addresses, str) else list(addresses)
        if not addresses:
            raise ValueError("addresses must name a shard, or be None for a store in this process")
        tls = credentials(tls_ca, tls_cert, tls_key)
        transport = GrpcTransport(addresses, token, timeout, tls)
    return open_store(transport, read_only)


def open_store(transport: Transport, read_only: bool) -> "Store":
    """The rest of a `connect`."""
    client = Client(transport, read_only=read_only)
    try:
        client.refresh()
        client.connected_at = client.seen()
        if losses := client.losses():
            warn(
                f"{'; '.join(losses)}. Roll back with store.load() or store.restore(), or go on "
                "from there; --durable keeps changes through a kill, and with --sync-every 0 "
                "through a power cut"
            )
    except BaseException:
        client.close()
        raise
    return Store(client)


class Store:
    """Tables and dense parameters, in this process or on shards. Thread-safe."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def table(
        self,
        name: str,
        dim: int | None = None,
        optimizer: RowOptimizer | None = None,
        initializer: str | float | None = None,
        seed: int | None = None,
        dtype: torch.dtype | None = None,
        *,
        init_scale: float | None = None,
        admit_after: int | None = None,
        max_idle_steps: int | None = None,
        max_rows: int | None = None,
    ) -> Table:
        """Makes a table, or attaches to one. What is given must agree with an existing table.

        A new table needs `dim`. It defaults to `optim.SGD()`, "uniform" within 0.05, seed 0 and
        float32, admits every id at once, and evicts none.
        """
        options: dict[str, Any] = {
            "dim": dim,
            "optimizer": optimizer,
            "initializer": initializer,
            "seed": seed,
            "dtype": None if dtype is None else dtype_info(dtype).name,
            "init_scale": init_scale,
            "admit_after": admit_after,
            "max_idle_steps": max_idle_steps,
            "max_rows": max_rows,
        }
        given = {key: value for key, value in options.items() if value is not None}
        if init_scale is not None and initializer not in (None, *DISTRIBUTIONS):
            scaled = tuple(DISTRIBUTIONS)
            raise ValueError(f"init_scale needs an initializer in {scaled}, got {initializer!r}")
        with self._client.changing:
            known = self._find(name, dense=False, required=dim is None)
            settings = Settings(name, **given) if known is None else _agreed(known, given)
            shards = self._client.describe(name)
            if known is None and descriptions.is_unfinished(shards, name):
                # As an import of no rows, which waits for a live import and replaces a dead one.
                rows = np.empty((0, settings.dim), settings.storage)
                snapshots.create(self._client, settings, np.empty(0, np.int64), rows)
                settings = _agreed(self._find(name, dense=False, required=True) or settings, given)
            elif known is None or self._is_half_made(shards, name):
                self._client.define(settings)
            elif not self._client.read_only:
                housekeeping.complete_configure(self._client, name, shards)
            self._client.settings[name] = settings
        return Table(self._client, name)

    def _is_half_made(self, shards: list[descriptions.Description], name: str) -> bool:
        """Whether the table's maker has reached only some shards. A used one reached them all."""
        found = [shard["tables"].get(name) for shard in shards]
        used = any(table and (table["step"] or table["rows"]) for table in found)
        if used and None in found:  # unless another client made and used it during that call
            descriptions.require_everywhere(self._client.describe(name), name)
        return None in found

    def dense(self, name: str, value: Any = None, optimizer: RowOptimizer | None = None) -> Dense:
        """Makes a dense parameter that starts at `value`, or attaches to one as it is."""
        given: dict[str, Any] = {} if optimizer is None else {"optimizer": optimizer}
        with self._client.changing:
            known = self._find(name, dense=True, required=value is None)
            if value is not None:
                tensor = tensors.as_tensor(value, "value").cpu()
                shape = tuple(tensor.shape)
                given |= {"shape": shape, "dim": dense_dim(shape)}
                given["dtype"] = dtype_info(tensor.dtype).name
                if known is None:
                    if descriptions.is_unfinished(self._client.describe(name), name):
                        raise ValueError(f"table {name!r} is partly there; drop it first")
                    settings = Settings(name, initializer="zeros", sharding="name", **given)
                    rows = tensors.to_array(tensor).reshape(-1, settings.dim)
                    self._client.define_dense(settings, rows)
                    self._find(name, dense=True, required=True)
            _agreed(self._client.settings[name], given)
        return Dense(self._client, name)

    def _find(self, name: str, *, dense: bool, required: bool) -> Settings | None:
        check_name(name)
        self._client.refresh(name)
        known = self._client.settings.get(name)
        kind, argument = ("dense parameter", "value") if dense else ("table", "dim")
        if known is None and required:
            raise KeyError(
                f"there is no {kind} {name!r}, and making one needs {argument}; "
                f"the store has {sorted(self.stats())}"
            )
        if known is not None and (known.shape is not None) != dense:
            raise ValueError(f"{known.label} already exists, so it cannot be a {kind}")
        return known

    def drop(self, name: str) -> None:
        """Removes a table or a dense parameter, and frees its memory."""
        housekeeping.drop(self._client, check_name(name))

    def stats(self) -> dict[str, dict[str, int]]:
        """For each name: `rows`, `step`, `waiting`, `evicted_idle` and `evicted_full`."""
        return {
            name: {key: value for key, value in table.items() if key != "settings"}
            for name, table in self._client.refresh()["tables"].items()
        }

    @overload
    def save(
        self, path: PathLike, *, base: PathLike | None = None, wait: Literal[True] = True
    ) -> None: ...

    @overload
    def save(
        self, path: PathLike, *, base: PathLike | None = None, wait: Literal[False]
    ) -> Future[None]: ...

    @overload
    def save(
        self, path: PathLike, *, base: PathLike | None = None, wait: bool
    ) -> Future[None] | None: ...

    def save(
        self, path: PathLike, *, base: PathLike | None = None, wait: bool = True
    ) -> Future[None] | None:
        """Writes a checkpoint to the directory `path` on this machine, atomically.

        With `base`, an earlier save of this store, it holds only what changed since, and needs
        that one to load. With `wait=False` it returns a future as soon as the instant is fixed.
        """
        if base is not None and not isinstance(base, str | os.PathLike):
            raise TypeError(f"base must be the path of an earlier save, got {base!r:.200}")
        if not isinstance(wait, bool):
            raise TypeError(f"wait must be True or False, got {wait!r:.200}")
        arguments = self._client, Path(path), None if base is None else Path(base), warn
        if not wait:
            return saves.start(*arguments)
        saves.save(*arguments)
        return None

    def load(
        self,
        path: PathLike | Sequence[PathLike],
        *,
        optimizer: RowOptimizer | None = None,
        tables: Iterable[str] | None = None,
    ) -> None:
        """Replaces everything with a checkpoint, ours or ElasticDL's, from any shard count.

        With `tables`, only those names are loaded, and the rest of the store stays as it is.
        A checkpoint in the shards' own directories is given as a list of those; `latest` comes
        with its log. `optimizer` is for ElasticDL's checkpoints, which record none. A
        `RuntimeWarning` names the tables that are dropped or redefined, and changes that are lost.
        """
        paths = [Path(path)] if isinstance(path, str | os.PathLike) else [Path(p) for p in path]
        if not paths:
            raise ValueError("path must name a checkpoint, got an empty list")
        names = None if tables is None else _names(tables)
        with self._client.saving:
            self._client.await_save()
            self._load(paths, optimizer, names)

    def _load(
        self, paths: list[Path], optimizer: RowOptimizer | None, names: list[str] | None
    ) -> None:
        if len(paths) == 1 and (folder := elasticdl_checkpoint.find(paths[0])):
            if optimizer is None:
                shard = self._client.describe(watch=False)[0]
                optimizer = optimizer_from_json(shard["elasticdl_optimizer"])
            source = partial(elasticdl_checkpoint.read, folder, optimizer)
        elif optimizer is not None:
            raise ValueError("optimizer is only for ElasticDL's checkpoints; ours hold their own")
        else:
            source = partial(save_load.open_checkpoint, paths, warn, names)
        if names is None:
            save_load.load(self._client, *source(), warn)
        else:
            save_load.load_tables(self._client, source, names, warn)

    def checkpoint(self, name: str) -> None:
        """Has each shard write a checkpoint in its own directory."""
        with self._client.saving:
            self._client.await_save()
            save_load.save_named(self._client, name)

    def restore(self, name: str) -> None:
        """Rolls every shard back to what `checkpoint(name)` wrote."""
        with self._client.saving:
            self._client.await_save()
            save_load.restore_named(self._client, name, warn)

    def close(self) -> None:
        """Waits for a pending save, and ends the connection. A store in this process is freed."""
        self._client.close()

    def __copy__(self) -> Self:
        return type(self)(self._client)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a Store cannot be pickled; save its rows with store.save(path), and call connect() "
            "in the other process. In Lightning, use save_hyperparameters(ignore='store')"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _names(tables: Any) -> list[str]:
    names = list(tables) if isinstance(tables, Iterable) and not isinstance(tables, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"tables must be a list of names, got {tables!r:.200}")
    return names


def _agreed(known: Settings, given: dict[str, Any]) -> Settings:
    known.require_same(dataclasses.replace(known, **given))
    return known
