"""The members' parameters and buffers, cut once for many calls of a loop.

A parameter's slices share its memory, so they follow every update. Of a small buffer each member
has a copy, which is filled before each call and stored after it.
"""

import operator
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from parallel_nets._base import compat
from parallel_nets._paths.lasting_buffers import LastingBuffers, word_of
from parallel_nets._paths.lasting_graph import Cut
from parallel_nets._paths.loop_tensors import Slices, is_ordinary
from parallel_nets._storage.blueprint import BaseLayer, stacked_tensors
from parallel_nets._storage.member_parameter import MemberParameter
from parallel_nets._storage.selection import Members

_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_GRAD_FN = operator.attrgetter("grad_fn")


def can_last(layers: list[BaseLayer]) -> bool:
    """On a GPU an autograd node belongs to the stream that it was made on, so it cannot be kept."""
    parameters, buffers = (stacked_tensors(layers, group) for group in ("_parameters", "_buffers"))
    return (
        all(type(parameter) is nn.Parameter for parameter in parameters)
        and all(x.is_cpu and is_ordinary(x) and not x.is_quantized for x in parameters + buffers)
        and all(x.is_contiguous() and not (x.requires_grad or x.is_conj()) for x in buffers)
    )


class LastingSlices(Slices):
    """`Slices` of all members, for calls in the grad mode that they were made in."""

    def __init__(self, layers: list[BaseLayer], members: Members) -> None:
        super().__init__(layers[0], members, exact_layouts=False)
        self._differentiates = torch.is_grad_enabled()
        self._cuts: list[Cut] = []
        self._weights = stacked_tensors(layers, "_parameters")
        buffers = stacked_tensors(layers, "_buffers")
        self._rows = {id(stacked): self._cut_parameter(stacked) for stacked in self._weights}
        self._rows |= {id(stacked): self._cut_buffer(stacked) for stacked in buffers}
        self._pieces = [piece for rows in self._rows.values() for piece in rows]
        self._copies = list(self._group_copies(buffers))
        self._stacked = self._weights + buffers
        # How all of these were at the start.
        self._stacked_aliases = [stacked.data for stacked in self._stacked]
        self._piece_aliases = [piece.data for piece in self._pieces]
        self._dicts = list(map(vars, self._weights))  # which `swap_tensors` exchanges
        self._flags = list(map(_REQUIRES_GRAD, self._stacked))
        self._histories = list(map(_GRAD_FN, self._pieces))
        self._weight_versions = list(map(compat.version, self._weights))

    def _cut_parameter(self, stacked: Tensor) -> list[Tensor]:
        if stacked.requires_grad and self._differentiates:
            self._cuts.append(Cut(stacked))
            cut = self._cuts[-1].pieces()
        else:
            learns = stacked.requires_grad and not stacked.is_inference()
            cut = [piece.data.requires_grad_(learns) for piece in stacked.data.unbind()]
        pieces = [MemberParameter.of(piece, stacked, index) for index, piece in enumerate(cut)]
        self._parameters[id(stacked)] = stacked, stacked.requires_grad, pieces
        return pieces

    def _cut_buffer(self, stacked: Tensor) -> list[Tensor]:
        return [Slices.buffer(self, stacked, position) for position in range(len(stacked))]

    def _group_copies(self, buffers: list[Tensor]) -> Iterator[LastingBuffers]:
        copied = [x for x in buffers if id(x) not in self._in_place and x.numel()]
        for word in set(map(word_of, copied)):
            group = [x for x in copied if word_of(x) is word]
            yield LastingBuffers(group, [self._rows[id(x)] for x in group])

    def parameter(self, stacked: Tensor, position: int) -> Tensor:
        return self._rows[id(stacked)][position]

    def buffer(self, stacked: Tensor, position: int) -> Tensor:
        return self._rows[id(stacked)][position]

    def renew(self) -> bool:
        """Readies the slices for another call, or gives False if they no longer serve."""
        if not all(map(Tensor.is_set_to, self._stacked, self._stacked_aliases)):
            return False
        if list(map(_REQUIRES_GRAD, self._stacked)) != self._flags:
            return False
        for copies in self._copies:
            if not copies.are_current():
                if self._differentiates:  # a graph may still need the values that they hold
                    return False
                copies.load()
        if self._differentiates:
            if not all(map(operator.is_, map(vars, self._weights), self._dicts)):
                return False
            self.outdate_graphs()
        return True

    def outdate_graphs(self) -> None:
        """Slices count their own changes, so they are told of those to the whole."""
        versions = list(map(compat.version, self._weights))
        if versions == self._weight_versions:
            return
        rows = zip(self._rows.values(), versions, self._weight_versions, strict=False)
        changed = [piece for pieces, now, before in rows if now != before for piece in pieces]
        torch.autograd.graph.increment_version(changed)
        for cut in self._cuts:
            cut.version = compat.version(cut.stacked)
        self._weight_versions = versions

    def are_intact(self) -> bool:
        """Whether no slice has been given other memory, or another place in the graph."""
        return all(map(Tensor.is_set_to, self._pieces, self._piece_aliases)) and (
            not self._differentiates or list(map(_GRAD_FN, self._pieces)) == self._histories
        )

    def store_buffers(self) -> None:
        for copies in self._copies:
            copies.store()
