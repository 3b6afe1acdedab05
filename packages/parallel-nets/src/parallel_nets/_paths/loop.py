"""Runs a layer once for each member. This is the fallback, and the oracle of the batched paths."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from parallel_nets._base import compat, objects
from parallel_nets._base.arguments import entry_point, leaves, map_members
from parallel_nets._base.compare import same_values
from parallel_nets._base.snapshot import Snapshot
from parallel_nets._paths.cast import Cast, kept_cast, new_cast
from parallel_nets._paths.loop_tensors import Inputs, Slices, is_recording
from parallel_nets._storage import attributes, sparse
from parallel_nets._storage.blueprint import BaseLayer, Unset, walk
from parallel_nets._storage.keeping import Change, SharedState, changes_of
from parallel_nets._storage.own_memory import storage_reader
from parallel_nets._storage.real_modules import RealModules
from parallel_nets._storage.selection import Members

CONSTANTS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)


class SideEffect(RuntimeError):
    """A looped layer changed something that the batched code around it would not see."""


def run_loop(
    layer: BaseLayer,
    members: Members,
    size: int | None,
    args: Any,
    kwargs: dict[str, Any],
    *,
    exact_layouts: bool = False,
    method: str = "",
    is_chosen: bool = False,
) -> Any:
    """The outputs of `method`, or of a plain call, with a leading member axis.

    `size` is the whole ensemble's, or None inside batched code, where attributes may not change.
    With `exact_layouts`, each tensor lies in memory as a lone member's does. A loop that
    `is_chosen` over a batched call allows the same updates between the passes as that would.
    """
    cast = _cast_for(layer, members, size, (args, kwargs), exact_layouts, method)
    slices, inputs = cast.slices, Inputs(members, cast.exact_layouts)
    may_edit = not (size is None or members.compiled or torch.compiler.is_exporting())
    shared = cast.shared_state(size) if size and may_edit else None
    changes: list[tuple[int, Change]] = []
    try:
        if may_edit:
            runs, outputs = _run_freely(
                cast, members, shared, changes, inputs, args, kwargs, method
            )
            output = map_members(_join_outputs, outputs)
        else:
            runs, outputs = _run_unchanging(cast, members, size, inputs, args, kwargs, method)
            output = map_members(_join, outputs)
        finished = cast.finish(changes)
        flags = {} if finished else slices.changed_flags()
        if flags and (size is None or members.n < size):
            raise SideEffect(
                "forward leaves requires_grad changed, which needs a call of all members"
            )
    except BaseException:
        slices.restore_flags()
        if shared:
            shared.restore()
        raise
    if not finished:
        slices.write_back(flags)
    for index, change in changes:
        _keep_attribute(change, index, size or 0)
    if shared and shared.separated and not changes:
        shared.join_caches()
    if finished:
        cast.keep(layer)
        if is_chosen:
            cast.check_saved_only(output)
    else:
        _keep_buffers(runs, slices, members, size)
    return output


def _cast_for(
    layer: BaseLayer, members: Members, size: int | None, call: Any, exact: bool, method: str
) -> Cast:
    args, kwargs = call
    lone_tensor = len(args) == 1 and not kwargs and type(args[0]) is Tensor
    functions = [] if lone_tensor else list(filter(callable, leaves(call)))
    if not (exact or functions) and (cast := kept_cast(layer, members, method)):
        return cast
    layers = [part for _, part in walk(layer)]
    if reader := storage_reader(layers, functions, method):
        if size is None:
            raise SideEffect(f"a layer inside it runs in a loop and may call {reader}()")
        exact = True
    return new_cast(layers, members, method, exact)


def _run_freely(
    cast: Cast, members: Members, shared: SharedState | None, changes: list[tuple[int, Change]],
    inputs: Inputs, args: Any, kwargs: dict[str, Any], method: str,
) -> tuple[list[RealModules], list[Any]]:  # fmt: skip
    """Adds what each member does to its attributes to `changes`, with the member's index."""
    runs = [] if shared else list(map(cast.member, range(members.n)))
    outputs = []
    for position, index in enumerate(members.indices):
        if shared:  # the member before may have taken settings with it
            runs.append(cast.member(position))
        own_args, own_kwargs = inputs.of(args, kwargs, position)
        outputs.append(entry_point(runs[position].root, method)(*own_args, **own_kwargs))
        if shared:
            made = changes_of(runs[position])
            changes += [(index, change) for change in made]
            if shared.claim(index, made):
                cast.dismiss()
    if not shared:  # all in a row, since a member's work leaves this code out of the cache
        for index, made in zip(members.indices, map(changes_of, runs), strict=True):
            if made:
                changes += [(index, change) for change in made]
    return runs, outputs


def _run_unchanging(
    cast: Cast, members: Members, size: int | None, inputs: Inputs,
    args: Any, kwargs: dict[str, Any], method: str,
) -> tuple[list[RealModules], list[Any]]:  # fmt: skip
    """Inside batched code or a recorded graph, neither of which would follow an attribute."""
    exporting = torch.compiler.is_exporting()  # which leaves a model's attributes as they were
    runs, outputs = [], []
    with _unchanging_common(cast.layers) if exporting else contextlib.nullcontext():
        for position, index in enumerate(members.indices):
            with _unchanging(cast.layers, index, members, exporting):
                real = cast.member(position)
                if size is None:
                    _require_self_contained(real)
                call = inputs.of(args, kwargs, position)
                before = _fingerprint(call) if size is None else None
                outputs.append(entry_point(real.root, method)(*call[0], **call[1]))
                if before is not None and before != _fingerprint(call):
                    raise SideEffect(
                        "a layer inside it runs in a loop and changes its own arguments"
                    )
            runs.append(real)
            if not exporting and _refuse_changes(real, size):
                cast.dismiss()
    return runs, outputs


@contextlib.contextmanager
def _unchanging(
    layers: list[BaseLayer], index: int, members: Members, exporting: bool
) -> Iterator[None]:
    """A block after which a member's objects are as they were. It fails if they were edited."""
    own = attributes.own_state(layers, index)
    if members.compiled or exporting:  # a graph records the writes to these
        own = {key: value for key, value in own.items() if not isinstance(value, Tensor)}
    held = [(name, x) for (_, name), x in (attributes.shared_state(layers) | own).items()]
    if not held:
        yield
        return
    stop = attributes.structure(layers) | (attributes.common(layers) if exporting else {})
    if not (members.compiled or exporting):
        for name, value in held:
            if any(map(objects.is_opaque, objects.mutables([value], stop).values())):
                raise SideEffect(f"a layer inside it holds {name}, whose use cannot be undone")
    with _undoing(held, stop, recorded=members.compiled or exporting):
        yield


def _unchanging_common(layers: list[BaseLayer]) -> contextlib.AbstractContextManager[None]:
    """The same around a whole loop, whose later members see what the earlier ones have cached."""
    held = [(f"a shared {type(x).__name__}", x) for x in attributes.common(layers).values()]
    return _undoing(held, attributes.structure(layers), recorded=True)


@contextlib.contextmanager
def _undoing(
    held: list[tuple[str, Any]], stop: dict[int, Any], *, recorded: bool
) -> Iterator[None]:
    """An exported program computes a cache's values in each call, so filling one is no edit."""
    snapshot = Snapshot([value for _, value in held], stop, values=True)
    try:
        yield
        changed = snapshot.changed()
        if changed and torch.compiler.is_exporting() and snapshot.only_filled():
            changed = set()
    finally:
        snapshot.restore()
    for name, value in held:
        if id(value) in changed:
            if recorded:
                raise SideEffect(f"forward edits {name}, which a recorded graph cannot follow")
            raise SideEffect(f"a layer inside it edits {name}")


def _require_self_contained(real: RealModules) -> None:
    if linked := real.linked_values():
        made = set(map(id, real.memo.values()))
        for key, (value, _) in objects.reach(linked, made).items():
            if key not in made and isinstance(value, BaseLayer | nn.Parameter):
                raise SideEffect("a layer inside it runs in a loop and refers to other layers")


def _refuse_changes(real: RealModules, size: int | None) -> bool:
    """Whether buffers were replaced, which is the one change that is allowed."""
    changes = real.changes()
    for _, _, name in changes:
        if name == "_buffers":
            continue
        if size is None:
            raise SideEffect(f"a layer inside it sets {name}")
        raise SideEffect(f"forward sets {name}, which a compiled ensemble cannot follow")
    return bool(changes)


def _fingerprint(nest: Any) -> list[tuple[int, int | None]]:
    return [(id(x), compat.version(x) if isinstance(x, Tensor) else 0) for x in leaves(nest)]


def _join_outputs(*results: Any) -> Any:
    """`_join`, laid out as the ensemble returns it, so that this is the only copy."""
    first = results[0]
    if type(first) is not Tensor or first.layout is not torch.strided or not first.ndim:
        return _join(*results)
    shape = first.shape
    for result in results[1:]:
        if type(result) is not Tensor or result.shape != shape:
            return _join(*results)
    return torch.stack(results, 1).transpose(0, 1)


def _join(*results: Any) -> Any:
    first = results[0]
    if all(isinstance(result, Tensor) for result in results):
        if any(result.shape != first.shape for result in results):
            shapes = [list(result.shape) for result in results]
            raise ValueError(f"every member's output must have the same shape, got {shapes}")
        return sparse.stack(results)
    if all(isinstance(result, CONSTANTS) and result == first for result in results):
        return first
    kinds = sorted({type(result).__name__ for result in results})
    raise TypeError(
        "members must return tensors, distributions, or constants on which they agree, in tuples, "
        f"lists, dicts or dataclasses; got {' and '.join(kinds)}"
    )


def _keep_buffers(
    runs: list[RealModules], slices: Slices, members: Members, size: int | None
) -> None:
    for k, (layer, first) in enumerate(runs[0].pairs):
        for name in first._buffers:
            values: list[Any] = [real.pairs[k][1]._buffers.get(name) for real in runs]
            if all(value is None for value in values):
                continue
            if slices.need_storing(layer._buffers.get(name), values, first.training):
                _keep_buffer(layer, name, _join(*values).detach(), members, size)
                if values[0].layout is not torch.strided:
                    layer._blueprint.layouts[name] = sparse.layout_of(values[0])
            if name in first._non_persistent_buffers_set:
                layer._non_persistent_buffers_set.add(name)


def _keep_attribute(change: Change, index: int, size: int) -> None:
    layer, name, value = change
    blueprint = layer._blueprint
    if name in ("_parameters", "_modules"):
        raise RuntimeError(
            f"{blueprint.kind.__name__} replaces its {name[1:]} in forward, which an ensemble "
            "cannot follow; if it builds them lazily, call each member once first"
        )
    if name == "_buffers" or name in compat.RNN_CACHES:
        return
    if name in compat.CALL_HOOKS:  # one of them refers to the model, so the call had a copy
        warnings.warn(
            f"forward adds or removes a hook of {blueprint.kind.__name__}, which lasts only for "
            "that call, since hooks are stored once for all members; register it in __init__",
            RuntimeWarning,
            stacklevel=2,
        )
        return
    if name == "training":
        layer.training = value
        return
    if name not in blueprint.own:
        blueprint.own[name] = [blueprint.settings.pop(name, Unset)] * size
        blueprint.outdate_plans()
    blueprint.own[name][index] = value


def _keep_buffer(
    layer: BaseLayer, name: str, values: Tensor, members: Members, size: int | None
) -> None:
    held = members.of(layer._buffers.get(name))
    form = values.shape, values.dtype, values.layout
    if held is not None and (held.shape, held.dtype, held.layout) == form:
        if compat.is_traced(values) or is_recording() or not same_values(held, values):
            held.copy_(values)
    elif size == members.n and not members.tensors:
        layer._buffers[name] = values
    else:
        raise SideEffect(f"the buffer {name} changes shape, which needs a call of all members")
