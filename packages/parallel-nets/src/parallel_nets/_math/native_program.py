"""Runs a program on the kernel: one call forward, and one autograd node with one call backward.

A caller may change a tensor between the passes wherever torch's own layers would let it. So the
weights are not saved tensors, all of which autograd would check; only those that are read are.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_nets._base import compat
from parallel_nets._math import buffers, custom_backward, kernel
from parallel_nets._math.program import Kind, Program, run_plainly

_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_DETACH = Tensor.detach
_NONES = itertools.repeat(None)


class _Unsuitable(Exception):
    """The kernel does not take one of the tensors."""


class _Flow(NamedTuple):
    """Where gradients go. Sources are the inputs, and then the tensors."""

    is_live: list[bool]  # for each source: whether an output that has a gradient depends on it
    is_wanted: list[bool]  # and it needs a gradient too
    wanted_inputs: list[int]
    wanted_tensors: list[int]
    read: list[int]  # the tensors whose values the kernel's backward reads
    copied: list[int]  # the inputs that torch's own layers would not save
    has_frozen_start: bool


class NativeProgram:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.native = kernel.Program(program.ops, program.widths, program.shapes)
        self.input_count = sum(op.kind is Kind.INPUT for op in program.ops)
        widths = [program.widths[op.a] for op in program.ops if op.kind is Kind.OUTPUT]
        self._tails = [() if flat else (w,) for w, flat in zip(widths, program.flat, strict=True)]
        self._every_output = (True,) * len(widths)
        self.flows = _Flows(program, self.input_count)

    def infer(
        self,
        members: Sequence[int] | None,
        size: int,
        rows: int,
        inputs: Sequence[Tensor],
        tensors: Sequence[Tensor],
        records: Tensor | None = None,
    ) -> Sequence[Tensor] | None:
        """As `run_plainly` for `members` out of `size`, with no graph. None if that fails."""
        n, outputs = size if members is None else len(members), []
        for tail in self._tails:
            outputs.append(tensors[0].new_empty(rows, n, *tail))
        how = kernel.TERMS, kernel.isa, torch.get_num_threads()
        done = self.native.forward(*how, size, members, rows, tensors, records, inputs, outputs)
        return outputs if done else None

    def run(
        self, n: int, rows: int, inputs: list[Tensor], tensors: list[Tensor]
    ) -> Sequence[Tensor] | None:
        """The same for all members, with a graph if one is needed."""
        needs = tuple(map(_REQUIRES_GRAD, inputs + tensors))
        if True not in needs:
            return self.infer(None, n, rows, inputs, tensors)
        flow = self.flows[needs, self._every_output]
        if flow.has_frozen_start and len(self._tails) > 1:
            return None  # in torch its outputs might have separate graphs, or none
        for k in flow.copied:
            inputs[k] = inputs[k].clone()
        try:
            outputs: Sequence[Tensor] = _Program.apply(self, n, rows, *inputs, *tensors)
        except _Unsuitable:
            return None
        return outputs


class _Flows(dict[tuple[tuple[bool, ...], tuple[bool, ...]], _Flow]):
    """By the sources that need a gradient, and the outputs that have one."""

    def __init__(self, program: Program, inputs: int) -> None:
        self._program, self._inputs = program, inputs

    def __missing__(self, key: Any) -> _Flow:
        return self.setdefault(key, _flow(self._program, self._inputs, *key))


def _flow(program: Program, inputs: int, needs: Sequence[bool], given: Sequence[bool]) -> _Flow:
    learning: set[int] = set()
    input_of, saved, frozen_start = {}, set(), False
    for op in program.ops:
        sources = [inputs + k for k in (op.weight, op.bias) if k >= 0]
        if op.kind is Kind.INPUT:
            sources, input_of[op.out] = [op.place], op.place
        elif op.kind is Kind.LINEAR and op.a in input_of and needs[sources[0]]:
            saved.add(input_of[op.a])
        if op.kind is not Kind.OUTPUT and (
            learning & {op.a, op.b} or any(needs[k] for k in sources)
        ):
            learning.add(op.out)
        frozen_start |= op.kind is Kind.LINEAR and op.out not in learning
    live_values: set[int] = set()
    live, read = set(), set()
    for op in reversed(program.ops):
        if given[op.place] if op.kind is Kind.OUTPUT else op.out in live_values:
            live_values |= {op.a, op.b}
            live |= {inputs + k for k in (op.weight, op.bias) if k >= 0}
            live |= {op.place} if op.kind is Kind.INPUT else set()
            if op.weight >= 0 and op.a in learning:
                read.add(op.weight)
    is_live = [k in live for k in range(len(needs))]
    is_wanted = [need and alive for need, alive in zip(needs, is_live, strict=True)]
    copied = [k for k in range(inputs) if k not in saved or len(given) > 1]
    wanted = [
        [k for k, x in enumerate(part) if x] for part in (is_wanted[:inputs], is_wanted[inputs:])
    ]
    return _Flow(is_live, is_wanted, wanted[0], wanted[1], sorted(read), copied, frozen_start)


class _Program(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: NativeProgram, n: int, rows: int, *sources: Tensor) -> Any:
        inputs, tensors = sources[: program.input_count], sources[program.input_count :]
        records = buffers.take(program.native.record_floats(n, rows), tensors[0])
        outputs = program.infer(None, n, rows, inputs, tensors, records)
        if outputs is None:
            raise _Unsuitable
        # The aliases keep the values if a parameter's `data` is assigned, as torch's layers do.
        ctx.call = program, n, rows, tensors, [*map(_DETACH, tensors)], compat.versions(tensors)
        ctx.spared = None
        ctx.save_for_backward(records, *inputs)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        program, n, rows, tensors, values, versions = ctx.call
        records, *inputs = saved = ctx.spared or ctx.saved_tensors
        given, count = tuple(map(operator.is_not, grads, _NONES)), len(inputs)
        needs, is_changed = ctx.needs_input_grad[3:], compat.versions(tensors) != versions
        if is_changed or False in given or True in needs[:count]:  # or else asking cannot pay
            needs = compat.gradients_asked_for(ctx)
            # In torch, a backward that stops short of the trunk leaves other heads their graphs.
            if False in given and needs != ctx.needs_input_grad[3:]:
                ctx.spared = saved
        flow = program.flows[needs, given]
        present = [*itertools.compress(grads, given)]
        if not torch.is_grad_enabled() and compat.runs_plainly():  # batched gradients do not suit
            if is_changed:
                _require_unchanged(tensors, versions, flow.read)
            found: list[Any] = [None] * len(flow.is_live)
            for k in flow.wanted_inputs:  # autograd sums a shared one's over the members
                found[k] = records.new_empty(n, rows, inputs[k].shape[-1])
            for k in flow.wanted_tensors:
                found[count + k] = torch.empty_like(values[k])
            how = kernel.TERMS, kernel.isa, torch.get_num_threads(), n, rows, values, records
            if program.native.backward(*how, inputs, grads, found[:count], found[count:]):
                return None, None, None, *found
        if not present:
            return (None,) * len(ctx.needs_input_grad)
        live = [k for k, is_live in enumerate(flow.is_live[count:]) if is_live]
        _require_unchanged(tensors, versions, live)
        if not all(tensors[k].is_set_to(values[k]) for k in live):
            raise RuntimeError("a parameter's data has been replaced between forward and backward")

        def twin(*sources: Tensor) -> list[Tensor]:
            outputs = run_plainly(program.program, rows, sources[:count], sources[count:])
            return [y for y, has_gradient in zip(outputs, given, strict=True) if has_gradient]

        found = custom_backward.twin_gradients(twin, [*inputs, *tensors], flow.is_wanted, present)
        return None, None, None, *found


def _require_unchanged(tensors: Sequence[Tensor], versions: list[Any], read: list[int]) -> None:
    for k in read:
        if compat.version(tensors[k]) != versions[k]:
            raise RuntimeError(
                f"a tensor of shape {list(tensors[k].shape)} that the gradient needs has been "
                "modified by an inplace operation between forward and backward"
            )
