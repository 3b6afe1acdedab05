"""One attempt to run a model's own `forward` for all members at once."""

import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from parallel_nets._base import compat, objects
from parallel_nets._base.arguments import Stack, entry_point, leaves, map_tensors
from parallel_nets._base.outputs import map_outputs
from parallel_nets._base.snapshot import Snapshot
from parallel_nets._base.tables import is_tensor_mapping, with_mappings
from parallel_nets._math.layers import spread
from parallel_nets._paths.batched.findings import Findings
from parallel_nets._paths.batched.function_mode import (
    DRAWS_IN_PYTHON,
    REPLACES_BUFFER,
    BatchMode,
    Changed,
    ModelUnbatchable,
    Unbatchable,
)
from parallel_nets._paths.batched.generators import Generators
from parallel_nets._paths.batched.input_copies import InputCopies
from parallel_nets._paths.batched.native_blocks import NativeBlocks
from parallel_nets._paths.batched.own_values import OwnValues, Path
from parallel_nets._paths.layer_rules import rule_for
from parallel_nets._paths.loop import CONSTANTS, SideEffect, run_loop
from parallel_nets._storage.attributes import Key, stateful
from parallel_nets._storage.blueprint import BaseLayer, Unset, walk
from parallel_nets._storage.real_modules import RealModules
from parallel_nets._storage.selection import Members
from spec_core.containers import map_leaves

_ENCODER_SIGNATURE = inspect.signature(nn.TransformerEncoder.forward)


def static_reason(layer: BaseLayer) -> str | None:
    """Why `layer` has to run in a loop, if that can be told without running it."""
    blueprint = layer._blueprint
    for name in compat.CALL_HOOKS:
        if blueprint.settings[name]:
            return "it has hooks, which must see each member alone"
    if issubclass(blueprint.kind, BaseLayer):
        return "it is an ensemble itself"
    return None


class Attempt:
    """After `run` has raised, `suspects` lists the layers to blame, innermost first."""

    def __init__(
        self,
        root: BaseLayer,
        members: Members,
        size: int,
        found: Findings,
        state: list[Key],
        blocks: NativeBlocks,
    ) -> None:
        """`state` names the settings that hold something mutable."""
        self._held = [(name, blueprint.settings[name]) for blueprint, name in state]
        self._snapshot: Snapshot | None = None
        self._blocks = blocks
        self._size, self._opened, self._ignored = size, found.opened, root._blueprint.ignored
        self._root, self._members, self._looped = root, members, found.looped
        self._guards_inputs = torch.is_grad_enabled() and not members.compiled
        self._inputs = InputCopies() if found.writes_to_input and self._guards_inputs else None
        self._real: RealModules | None = None
        self._blamed: BaseLayer | None = None
        self._has_tags = False
        self._stores: list[Callable[[], None]] = []
        self.notes: dict[int, str] = {}  # by layer id: what was called once for each member

    def run(self, args: Any, kwargs: dict[str, Any], method: str, *, first: bool) -> Any:
        """The outputs of `method`, with a leading member axis of size n or 1."""
        self._entries = ("forward", method.rpartition(".")[2])
        devices = self._devices(args, kwargs) if first else ()
        traced = self._members.compiled or not compat.can_read_generators()
        generators = self._generators = Generators(devices, first=first, traced=traced)
        level = compat.enter_vmap(self._members.n, "different")
        try:
            mode = self._mode = BatchMode(self._members.n, level, generators)
            mode.on_loop = self._note_function
            own = self._own = OwnValues(mode, self._members, self._ignored, self._opened)
            real = RealModules(self._root, self._parameter, self._buffer, own.attribute)
            self._real = real
            self._held += own.held
            if self._opened and (linked := self._linked(self._opened)):
                raise Changed(f"{min(linked)[0]} has come to refer to the model", min(linked)[0])
            self._has_tags = real.has_tags
            for layer, module in real.pairs:
                self._divert(layer, module, real)
            own.guard(module for _, module in real.pairs)
            if self._held:
                self._watch_objects(real)
            real.watch()
            args = map_leaves(self._argument, args)
            kwargs = kwargs and map_leaves(self._argument, kwargs)
            with mode:
                output = entry_point(real.root, method)(*args, **kwargs)
            if mode.failure is not None:
                raise mode.failure
            if self._inputs is not None:
                self._inputs.require_apart()
            writes = self._writes(real)
            if generators.needs_last_check():
                mode.before_drawing()
            if generators.python_moved():
                raise ModelUnbatchable(DRAWS_IN_PYTHON)
            if any(tensor is p for tensor, *_ in mode.undo for p in mode.parameters):
                self._members.may_have_written = True
            output = map_outputs(self._result, output)
            self._stores = writes
            return output
        finally:
            compat.leave_vmap()

    def confirm(self) -> None:
        """Call it once the attempt will not be undone."""
        for store in self._stores:
            store()
        if self._inputs is not None:
            self._inputs.write_back()

    def roll_back(self) -> None:
        for tensor, before, required_grad in reversed(self._mode.undo):
            with torch.no_grad():
                if tensor.is_sparse or not compat.is_plain(tensor):
                    (tensor if tensor.is_sparse else tensor.detach()).copy_(before)
                    continue
                tensor.data.copy_(before)  # an earlier graph may have saved BatchNorm's buffers
            if tensor.requires_grad and not required_grad:
                tensor.detach_()
        if self._snapshot is not None:
            self._snapshot.restore()
        self._generators.restore()

    def _devices(self, args: Any, kwargs: dict[str, Any]) -> list[torch.device]:
        given = [x.tensor if isinstance(x, Stack) else x for x in leaves((args, kwargs))]
        held = (*given, *self._root.parameters(), *self._root.buffers())
        devices = [x.device for x in held if isinstance(x, Tensor)]
        if torch.cuda.is_initialized():
            devices.append(torch.device("cuda", torch.cuda.current_device()))
        return devices

    def _watch_objects(self, real: RealModules) -> None:
        """The mode sees writes to tensors before they happen, so they need no copies."""
        self._snapshot = Snapshot([value for _, value in self._held], real.memo, values=False)
        self._mode.unregistered = [
            self._mode.notice(x) for x, _, _ in self._snapshot.tensors.values()
        ]
        if not self._snapshot.opaque:
            return
        hidden = objects.leading_to(self._snapshot.graph, map(id, self._snapshot.opaque))
        for layer, module in real.pairs:
            for name in stateful(layer._blueprint):
                if id(value := layer._blueprint.settings[name]) in hidden:
                    reason = f"it uses {name}, whose use cannot be undone"
                    module.__dict__[name] = self._own.withhold([value], reason)

    def release(self) -> None:
        """Breaks the reference cycles, so that activations are freed without the collector."""
        self._mode.on_loop = self._mode.failure = None
        self._generators.settle()
        for _, module in self._real.pairs if self._real else ():
            module.__dict__.pop(compat.CALL_OVERRIDE, None)
        self._real, self._stores = None, []

    def wanted(self) -> set[Path]:
        """The withheld objects that the code used, and that another attempt could open."""
        return self._own.wanted - self._linked(self._own.wanted)

    def _linked(self, paths: Iterable[Path]) -> set[Path]:
        """Those that lead to the model's own parts, which an opened object would not get."""
        pairs = self._real.pairs if self._real else ()
        names = {name for layer, _ in pairs for name in layer._blueprint.linked}
        return {path for path in paths if path[0] in names}

    def suspects(self, error: BaseException) -> list[BaseLayer]:
        if self._blamed is not None:
            return [self._blamed]
        if isinstance(error, ModelUnbatchable):
            return [self._root]
        # Reading the locals of the first frame, which has caught the error, would make a cycle.
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
        layers = self._layers_in(reversed(frames))  # one with its own `__call__` cannot loop alone
        return [layer for layer in layers if layer._blueprint.kind.__call__ is nn.Module.__call__]

    def _layers_in(self, frames: Iterable[FrameType]) -> list[BaseLayer]:
        layers = {id(module): layer for layer, module in self._real.pairs} if self._real else {}
        owners = (id(frame.f_locals.get("self")) for frame in frames)
        return [layers[owner] for owner in owners if owner in layers]

    def _note_function(self, name: str) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        inside = [frame for frame in frames if frame.f_code.co_name in self._entries][:1]
        layer = (self._layers_in(inside) or [self._root])[0]
        self.notes[id(layer)] = f"{name} is called once for each member"

    def _parameter(self, stacked: Tensor) -> Any:
        if stacked.is_sparse:
            return self._own.withhold([stacked], "it uses a sparse parameter")
        self._mode.parameters.append(self._members.of(stacked))
        hidden = compat.hide_axis(self._mode.parameters[-1], 0, self._mode.level)
        return compat.as_parameter(hidden)

    def _buffer(self, stacked: Tensor) -> Any:
        if stacked.is_sparse:
            return self._own.withhold([stacked], "it uses a sparse buffer")
        self._mode.lasting.append(self._members.of(stacked))
        return compat.hide_axis(self._mode.lasting[-1], 0, self._mode.level)

    def _argument(self, leaf: Any) -> Any:
        if isinstance(leaf, Stack):
            return compat.hide_axis(self._input(leaf.tensor), 0, self._mode.level)
        return self._mode.notice(self._input(leaf)) if isinstance(leaf, Tensor) else leaf

    def _input(self, given: Tensor) -> Tensor:
        if self._inputs is not None:
            given = self._inputs.of(given)
        elif self._guards_inputs:
            self._mode.guarded.append(given)
        self._mode.lasting.append(given)
        return given

    def _result(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            if leaf.layout is not torch.strided:
                raise Unbatchable("it returns a sparse tensor")
            tensor = self._mode.reveal(leaf)
            held = (*self._mode.lasting, *self._mode.unregistered, *self._mode.parameters)
            aliases = any(compat.shares_memory(tensor, other) for other in held)
            return tensor.clone() if aliases else tensor
        if not isinstance(leaf, CONSTANTS):
            raise Unbatchable(f"it returns a {type(leaf).__name__}")
        return leaf

    def _assignments(self) -> list[tuple[BaseLayer, nn.Module, str]]:
        """The ignored attributes that the code has set. It raises if anything else has changed."""
        changes = self._real.changes() if self._real else []
        for layer, _, name in changes:
            # Any layer may read an attribute, but a looped layer's buffers are updated in place.
            if name == "_buffers":
                self._blamed = layer
                raise Unbatchable(REPLACES_BUFFER)
            blueprint = layer._blueprint
            if name not in self._ignored or name in blueprint.linked or name in stateful(blueprint):
                raise Changed(f"it sets {blueprint.kind.__name__}.{name}", name)
        if changed := self._snapshot and self._snapshot.changed():
            name = next(name for name, value in self._held if id(value) in changed)
            raise Changed(f"it edits {name}", name)
        return changes

    def _writes(self, real: RealModules) -> list[Callable[[], None]]:
        """The steps that give the members what the code has put in ignored attributes."""
        changes = self._assignments()
        if not (changes or (self._opened and self._own.edited())):
            return []
        assigned: list[Any] = [
            (name, vars(module).get(name, Unset), functools.partial(self._store, layer, name))
            for layer, module, name in changes
        ]
        foreign = {*map(id, real.memo.values()), *(self._snapshot.graph if self._snapshot else ())}
        return self._own.writes(assigned, foreign)

    def _store(self, layer: BaseLayer, name: str, index: int, value: Any) -> None:
        layer._blueprint.own_values(name, self._size)[index] = value

    def _require_seen_by(self, layer: BaseLayer) -> None:
        """A layer that runs apart reads the members' own attributes, which have no writes yet."""
        assigned, edited = self._assignments(), self._own.edited()
        for _, part in walk(layer) if assigned or edited else ():
            if part._blueprint.own or any(part is owner for owner, _, _ in assigned):
                name = assigned[0][2] if assigned else edited[0].name
                raise Changed(f"it edits {name} before a layer that loops", name)

    def _divert(self, layer: BaseLayer, module: nn.Module, real: RealModules) -> None:
        """Takes over the calls of a module whose own `forward` is not to run batched."""
        call: Callable[..., Any]
        if isinstance(module, nn.RNNBase):  # on a GPU it would ask batched weights for addresses
            module.__dict__["flatten_parameters"] = _do_nothing
        if id(layer) in self._looped or static_reason(layer):
            if type(module).__call__ is not nn.Module.__call__:
                raise Unbatchable(f"{type(module).__name__} needs a loop and overrides __call__")
            call = functools.partial(self._outside, self._loop, layer)
        elif rule := rule_for(module):
            call = functools.partial(self._outside, functools.partial(self._apply, rule), layer)
        elif type(module) is nn.TransformerEncoder:
            call = functools.partial(self._encode, layer, module)
        elif self._blocks.may_take(layer) and not self._members.compiled:
            if layer is self._root and not self._entries[1]:  # the whole call is no program
                return
            how = self._mode, self._members, real.changes, layer, module
            call = functools.partial(self._blocks.call, *how)
        else:
            return
        module.__dict__[compat.CALL_OVERRIDE] = call

    def _outside(
        self, body: Callable[..., Any], layer: BaseLayer, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs `body` with neither vmap nor the mode, on tensors that show their member axis."""
        mode = self._mode
        active = compat.pop_function_mode()
        try:
            mode.refuse_checkpointing()
            self._require_seen_by(layer)
            suspended = compat.suspend_vmap()
            try:
                for buffer in layer.buffers():
                    held = self._members.of(buffer)
                    if held.is_sparse:
                        mode.remember(held)
                    else:
                        mode.before_writing(held)
                mode.before_drawing()
                output = body(layer, args, kwargs)
                mode.generators.drew()
            finally:
                compat.resume_vmap(suspended)
            return with_mappings(map_outputs(mode.hide, output))
        except Exception as error:
            mode.failure = error
            raise
        finally:
            compat.push_function_mode(active)

    def _loop(self, layer: BaseLayer, args: Any, kwargs: dict[str, Any]) -> Any:
        mode = self._mode
        for leaf in leaves((args, kwargs)):  # whose tensors would keep their hidden axis
            if isinstance(leaf, Distribution) or is_tensor_mapping(leaf):
                raise SideEffect(f"a layer inside it loops and takes a {type(leaf).__name__}")
        call = map_tensors(
            lambda x: Stack(mode.reveal(x)) if mode.is_batched(x) else x, (args, kwargs)
        )
        return run_loop(layer, self._members, None, *call)

    def _apply(
        self, rule: Callable[..., Any], layer: BaseLayer, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        members = self._members
        unopened = OwnValues(self._mode, members, self._ignored, ())

        def own(name: str, values: list[Any], is_label: bool) -> Any:
            value = unopened.attribute(name, values, is_label)
            return self._mode.reveal(value) if issubclass(type(value), Tensor) else value

        def tensor(stacked: Tensor) -> Any:  # tags must not stay on the stacked tensor itself
            held = members.of(stacked)
            return held[:] if self._has_tags and not held.is_sparse else held

        real = RealModules(layer, tensor, tensor, own)
        real.put_tags()
        module = real.root
        unopened.guard(part for _, part in real.pairs)
        args, kwargs = map_tensors(
            lambda x: spread(self._mode.reveal(x), members.n), (args, kwargs)
        )
        try:
            output = rule(module, *args, **kwargs)
        except Exception as error:
            if isinstance(self._mode.failure, Unbatchable):  # it used what differs among members
                raise self._mode.failure from None
            raise RuleError from error
        for leaf in leaves(output):
            if isinstance(leaf, Distribution):
                raise RuleError from TypeError(
                    f"the rule for {type(module).__name__} must return tensors, "
                    f"got a {type(leaf).__name__}"
                )
            if isinstance(leaf, Tensor) and leaf.shape[:1] != (members.n,):
                raise RuleError from ValueError(
                    f"the rule for {type(module).__name__} must return tensors with a leading axis "
                    f"of {members.n} members, got shape {list(leaf.shape)}"
                )
        return output

    def _encode(self, layer: BaseLayer, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = _ENCODER_SIGNATURE.bind(module, *args, **kwargs).arguments
        del given["self"]
        padded = given.get("src_key_padding_mask") is not None
        learns = torch.is_grad_enabled() and any(p.requires_grad for p in layer.parameters())
        if padded and module.use_nested_tensor and not (module.training or learns):
            self.notes[id(layer)] = "padded inference loops, for torch's nested-tensor results"
            return self._outside(self._loop, layer, **given)
        if given.get("is_causal") is None and self._mode.is_batched(given.get("mask")):
            given["is_causal"] = False  # only a hint, for which torch would read the mask
        return module.forward(**given)


def _do_nothing() -> None:
    pass


class RuleError(Exception):
    """Carries a rule's exception, as its cause, past the fallback: a broken rule must be seen."""
