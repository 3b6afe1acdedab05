"""Chooses how a call is run: as a native program, a chain, one batched `forward`, or in a loop.

A batched attempt that fails is undone, the innermost layer on its traceback is set to loop, and the
call starts again, until at worst the whole model loops. That is remembered only once the call has
succeeded, so a bad input, which fails in the loop too, leaves no mark.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._base.arguments import Stack
from parallel_nets._paths.batched.attempt import Attempt, RuleError, static_reason
from parallel_nets._paths.batched.findings import Findings
from parallel_nets._paths.batched.function_mode import READS_LAYOUT, Unbatchable, WritesToInput
from parallel_nets._paths.batched.native_blocks import NativeBlocks
from parallel_nets._paths.direct import chain_of
from parallel_nets._paths.fusing import fuse
from parallel_nets._paths.layer_rules import USER_RULES
from parallel_nets._paths.loop import SideEffect, run_loop
from parallel_nets._paths.loop_choice import LoopChoice
from parallel_nets._paths.loop_tensors import is_recording
from parallel_nets._paths.loop_warning import Cause, warn_of_loop
from parallel_nets._paths.native.programs import Programs
from parallel_nets._paths.plan import LayerPlan as LayerPlan  # pickles look for it here
from parallel_nets._paths.plan import Plan, native_plan, plan_of, slowest
from parallel_nets._storage import attributes
from parallel_nets._storage.blueprint import BaseLayer, Edits, walk
from parallel_nets._storage.selection import Members
from parallel_nets._storage.stacked import StackedLayer

_CHAIN_LAYOUTS = (torch.strided, torch.sparse_coo)
_AS_IT_IS = contextlib.nullcontext()
_HOOK_ADDED = (
    "forward leaves a new hook on one of its layers. Hooks are stored once, so each member's will "
    "run for all of them; register it in __init__, or remove it before forward returns"
)
_HOOK_REMOVED = (
    "forward removes a hook from one of its layers. Hooks are stored once, so it was gone for all "
    "members as soon as one removed it; call each member once before making the ensemble"
)


class Engine:
    """What has been worked out about one ensemble. A copy or a pickle starts afresh."""

    def __init__(self) -> None:
        self.edits = Edits()
        self._edition = ""
        self._root_id = 0
        self._findings: dict[tuple[bool, str], Findings] = {}  # by training flag and method
        self._loop_choice = LoopChoice()
        self._warned: set[tuple[bool, str]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, ()

    def _prepare(self, root: BaseLayer) -> None:
        if self._edition == self.edits.edition and self._root_id == id(root):
            return
        weak_root: Any = weakref.proxy(root)  # the root holds the engine
        self._layers: list[BaseLayer] = [weak_root, *[layer for _, layer in walk(root)][1:]]
        self.edits.follow(self._layers)
        self._loop_choice.follow(self._layers)
        self._programs, self._blocks = Programs(), NativeBlocks(root, self._layers[1:])
        self._unbatchable = compat.why_not_batched()
        self._state = list(attributes.shared_state(self._layers))
        chain = chain_of(weak_root, is_root=True)
        self._chain = chain and fuse(chain)
        self._hooks = [
            layer._blueprint.settings[name] for layer in self._layers for name in compat.CALL_HOOKS
        ]
        for found in self._findings.values():
            for layer in (root, *self._layers[1:]):
                if layer._blueprint.kind in USER_RULES:
                    found.looped.pop(id(layer), None)
        self._edition, self._root_id = self.edits.edition, id(root)

    def layers(self, root: BaseLayer) -> list[BaseLayer]:
        self._prepare(root)
        return self._layers

    def run_natively(
        self, root: BaseLayer, members: Members, indices: Any, args: Any, kwargs: Any, method: str
    ) -> Any:
        """The outputs with members on axis 1, or None if the call must take another path."""
        self._prepare(root)
        return self._programs.run(root, method, members, indices, args, kwargs)

    def run(
        self, root: BaseLayer, members: Members, size: int, args: Any, kwargs: Any, method: str
    ) -> Any:
        """The outputs of `method`, with a leading member axis of size n or 1."""
        self._prepare(root)
        chain = self._chain if method in ("", "forward") else None
        if chain is not None and len(args) == 1 and not kwargs and not any(self._hooks):
            x = args[0]
            if isinstance(x, Stack) or (isinstance(x, Tensor) and x.layout in _CHAIN_LAYOUTS):
                x = x.tensor if isinstance(x, Stack) else x.unsqueeze(0)
                for step, layer in chain:
                    x = step(layer, x, members)
                return x
        hooks = sum(map(len, self._hooks))
        output = self._run_forward(root, members, size, args, kwargs, method)
        added = sum(map(len, self._hooks)) - hooks
        if added:  # no error, since a hook that only looks does no harm
            warnings.warn(_HOOK_ADDED if added > 0 else _HOOK_REMOVED, RuntimeWarning, stacklevel=2)
        return output

    def _run_forward(
        self, root: BaseLayer, members: Members, size: int, args: Any, kwargs: Any, method: str
    ) -> Any:
        if is_recording():  # neither tracer can follow vmap
            return run_loop(root, members, size, args, kwargs, method=method)
        key = root.training, method or "forward"
        known = self._findings.get(key)
        found = Findings({}, {}) if known is None else known
        cause: Cause | None = None
        while not (self._unbatchable or id(root) in found.looped or static_reason(root)):
            way = self._loop_choice.way(key, members, args, kwargs)
            if way.loops:
                return run_loop(root, members, size, args, kwargs, method=method, is_chosen=True)
            attempt = Attempt(root, members, size, found, self._state, self._blocks)
            # A checkpoint would count what an undone attempt has saved, so one that may well be
            # undone is kept from it, and then made again.
            is_unsure = not (way.is_settled and self._findings.get(key) is found)
            is_rehearsal = is_unsure and not members.compiled and compat.in_checkpoint()
            try:
                with _saving_plainly() if is_rehearsal else _AS_IT_IS:
                    output = way.run(attempt.run, args, kwargs, method, first=known is None)
            except compat.unrelated_errors():
                raise
            except WritesToInput:
                attempt.roll_back()
                found = found._replace(writes_to_input=True)
            except RuleError as error:
                attempt.roll_back()
                raise (error.__cause__ or error) from None
            except Exception as error:
                attempt.roll_back()
                if wanted := attempt.wanted() - found.opened:
                    found = found._replace(opened=found.opened | wanted)
                    continue
                fresh = (x for x in attempt.suspects(error) if id(x) not in found.looped)
                found = found.with_loop(next(fresh, root), _reason(error))
                if cause is None or not isinstance(error, SideEffect):  # which only follows
                    cause = Cause.of(error, _reason(error))
            else:
                found.notes.update(attempt.notes)
                self._findings[key] = found
                if not (way.loops or is_rehearsal):
                    attempt.confirm()
                    return output
                del output
                attempt.roll_back()
            finally:
                attempt.release()
        exact = found.looped.get(id(root), "").endswith(READS_LAYOUT)
        reason = self._unbatchable or static_reason(root) or found.looped[id(root)]
        output = run_loop(root, members, size, args, kwargs, exact_layouts=exact, method=method)
        self._findings[key] = found
        if key not in self._warned:
            self._warned.add(key)
            warn_of_loop(root, key[1], cause or Cause(reason))
        return output

    def plan(self, root: BaseLayer, forced_loop: str | None, method: str | None) -> Plan:
        """For `method`, or else the slowest way of each layer among the methods called so far."""
        self._prepare(root)
        if method is not None:
            return self._plan_of(root, forced_loop, method)
        called = dict.fromkeys([*self._findings, *sorted(self._programs.natives)])
        others = [name for mode, name in called if mode == root.training]
        plain = "forward" in others or self._chain is not None or not others
        plans = [self._plan_of(root, forced_loop, "forward")] if plain else []
        plans += [self._plan_of(root, forced_loop, name) for name in others if name != "forward"]
        return slowest(plans)

    def _plan_of(self, root: BaseLayer, forced_loop: str | None, name: str) -> Plan:
        key = root.training, name
        if key in self._programs.natives:
            return native_plan(root)
        is_chain = self._chain is not None and not any(self._hooks) and name == "forward"
        unbatchable = None if is_chain else self._unbatchable
        return plan_of(
            root,
            name,
            self._findings.get(key),
            why_all_loop=forced_loop or unbatchable or self._loop_choice.reason(key),
            why_no_program=self._programs.obstacles.get(key),
            is_chain=is_chain,
            is_native=self._blocks.has_taken,
        )


class Root(StackedLayer):
    """The base of `Ensemble`: as much of it as routing and compiled calls know."""

    _engine: Engine
    _size: int
    _token: str
    _mark_rows: Callable[..., Any]
    _compute: Callable[..., Any]
    _run: Callable[..., Any]


def _saving_plainly() -> contextlib.AbstractContextManager[None]:
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)


def _reason(error: Exception) -> str:
    if isinstance(error, Unbatchable | SideEffect):
        return str(error)
    return f"batching it raised {type(error).__name__}: " + str(error).partition("\n")[0][:120]
