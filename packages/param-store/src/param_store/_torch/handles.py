"""A table and a dense parameter, as the user holds them."""

from typing import Any, NoReturn, Self

import torch

from param_store._base.arrays import Array
from param_store._base.optimizers import RowOptimizer
from param_store._base.settings import CONFIGURABLE, Settings
from param_store._connection import housekeeping
from param_store._connection.client import Client, TablePull, TablePush
from param_store._kernels import choice as kernels
from param_store._shard.table import check_size
from param_store._torch import devices, tensors
from spec_core import dtype_info


class _Unchanged:
    def __repr__(self) -> str:
        return "unchanged"


_UNCHANGED: Any = _Unchanged()


class _Handle:
    def __init__(self, client: Client, name: str) -> None:
        self._client, self._name = client, name
        self._drops = client.drops.get(name, 0)
        self._checked = self._look_up()
        self._pushes = 0  # made through this handle, and so without a StoreOptimizer

    @property
    def _settings(self) -> Settings:
        client = self._client
        settings = client.settings.get(self._name)
        if settings is None or settings is not self._checked or client.outdated:
            settings = self._checked = self._look_up()
        return settings

    def _look_up(self) -> Settings:
        client, name = self._client, self._name
        if client.drops.get(name, 0) != self._drops:
            raise KeyError(f"the store no longer has this {name!r}, which was dropped")
        if name in client.outdated or name not in client.settings:
            client.refresh(name)
        settings = client.settings.get(name)
        if settings is None or (settings.shape is None) != isinstance(self, Table):
            raise KeyError(f"the store no longer has {name!r}; a drop or a load has removed it")
        return settings

    @property
    def name(self) -> str:
        return self._name

    @property
    def dtype(self) -> torch.dtype:
        return dtype_info(self._settings.dtype).torch

    @property
    def optimizer(self) -> RowOptimizer:
        return self._settings.optimizer

    @property
    def step(self) -> int:
        """How many pushes it has had."""
        return self._count("step")

    def _count(self, key: str) -> int:
        return int(self._client.refresh(self._name)["tables"][self._settings.name][key])

    def _push(self, settings: Settings, ids: Array, grads: Array, lr: float | None) -> None:
        options = {} if lr is None else {"lr": lr}
        self._client.push([TablePush(settings, ids, grads.reshape(-1, settings.dim), options)])
        self._pushes += 1

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot be pickled; save the model's state_dict(), and the rows with "
            "store.save(path)"
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._name!r})"


class Table(_Handle):
    """A row for every int64 id. Made by `store.table`."""

    @property
    def dim(self) -> int:
        return self._settings.dim

    def __len__(self) -> int:
        return self._count("rows")

    def __bool__(self) -> bool:
        return True

    def pull(self, ids: Any, create: bool = True) -> torch.Tensor:
        """[*ids.shape, dim], on the device of `ids`. Without `create`, no row is stored."""
        settings, array = self._settings, tensors.id_array(ids)
        check_size(settings, array.size)
        distinct, inverse = kernels.unique(array.reshape(-1))
        (found,) = self._client.pull([TablePull(settings, distinct, bool(create))])
        device = ids.device if isinstance(ids, torch.Tensor) else torch.device("cpu")
        rows = devices.upload(tensors.to_tensor(found), device)
        if len(distinct) != array.size:
            rows = rows.index_select(0, devices.upload(torch.from_numpy(inverse), device))
        return rows.view(*array.shape, settings.dim)

    def push(self, ids: Any, grads: Any, *, lr: float | None = None) -> None:
        """One optimizer step with `grads` [*ids.shape, dim]. Repeated ids are summed first."""
        settings, array = self._settings, tensors.id_array(ids)
        rows = tensors.row_array(grads, (*array.shape, settings.dim), settings.real.name, "grads")
        self._push(settings, array.reshape(-1), rows, lr)

    def assign(self, ids: Any, rows: Any) -> None:
        """Overwrites rows, and keeps their slots. The last row of a repeated id wins."""
        settings, array = self._settings, tensors.id_array(ids)
        values = tensors.row_array(rows, (*array.shape, settings.dim), settings.dtype, "rows")
        self._client.assign(settings, array.reshape(-1), values.reshape(-1, settings.dim))

    def ids(self) -> torch.Tensor:
        """The ids that have a row, as int64 [n] in ascending order."""
        return torch.from_numpy(housekeeping.ids(self._client, self._settings.name))

    def contains(self, ids: Any) -> torch.Tensor:
        """Whether each id has a row, as bool of the shape and on the device of `ids`."""
        settings, array = self._settings, tensors.id_array(ids)
        found = housekeeping.contains(self._client, settings, array.reshape(-1))
        device = ids.device if isinstance(ids, torch.Tensor) else torch.device("cpu")
        return devices.upload(torch.from_numpy(found), device).view(array.shape)

    def delete(self, ids: Any) -> None:
        """Removes the ids' rows, slots and admission counts. Unknown ids are skipped."""
        housekeeping.delete(self._client, self._settings, tensors.id_array(ids).reshape(-1))

    def configure(
        self,
        *,
        optimizer: RowOptimizer = _UNCHANGED,
        admit_after: int = _UNCHANGED,
        max_idle_steps: int | None = _UNCHANGED,
        max_rows: int | None = _UNCHANGED,
    ) -> None:
        """Changes what is given; None lifts a limit. Another optimizer restarts the slots."""
        values = optimizer, admit_after, max_idle_steps, max_rows
        given = {k: v for k, v in zip(CONFIGURABLE, values, strict=True) if v is not _UNCHANGED}
        housekeeping.configure(self._client, self._settings.name, given)


class Dense(_Handle):
    """One tensor that lives whole on one shard. Made by `store.dense`."""

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._settings.shape or ())

    def pull(self) -> torch.Tensor:
        (rows,) = self._client.pull([TablePull(self._settings, self._settings.dense_ids, False)])
        return tensors.to_tensor(rows).view(self.shape)

    def push(self, grad: Any, *, lr: float | None = None) -> None:
        """One optimizer step."""
        settings = self._settings
        rows = tensors.row_array(grad, self.shape, settings.real.name, "grad")
        self._push(settings, settings.dense_ids, rows, lr)
