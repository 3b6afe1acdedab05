"""Nests: tuples, lists, dicts and namedtuples, to any depth, with specs or tensors as leaves.

They follow optree's rules: dicts are walked in sorted key order and None holds no leaf.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import optree
import torch

from spec_core._specs import TensorSpec

Nest: TypeAlias = Any


def flatten(nest: Nest) -> list[Any]:
    """The leaves of `nest`, in order."""
    return optree.tree_leaves(nest)


def map_nest(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """A nest like `nest` whose leaves are `function(leaf, *matching leaves of others)`."""
    return optree.tree_map(function, nest, *others)


def specs_of(nest: Nest, *, from_dim: int = 0) -> Nest:
    """The specs of a nest of tensors or arrays, leaving out the axes before `from_dim`."""

    def spec_of(path: tuple[Any, ...], leaf: Any) -> TensorSpec:
        if isinstance(leaf, torch.Tensor):
            return TensorSpec.from_tensor(leaf, from_dim)
        try:
            return TensorSpec.from_array(leaf, from_dim)
        except TypeError:
            raise TypeError(
                f"{leaf_name('nest', path)} must be a tensor or an array, got {type(leaf).__name__}"
            ) from None

    return optree.tree_map_with_path(spec_of, nest)


def check_nest(specs: Nest, nest: Nest, name: str = "input") -> tuple[int, ...]:
    """Returns the outer dims that all leaves share, or raises naming the leaf that differs."""
    paths, leaves, structure = flatten_specs(specs)
    first: tuple[str, tuple[int, ...]] | None = None
    for path, spec, tensor in zip(paths, leaves, leaves_like(structure, nest, name), strict=True):
        label = leaf_name(name, path)
        outer = spec.check(tensor, label)
        first = first or (label, outer)
        if outer != first[1]:
            raise ValueError(
                f"{label} must have outer dims {list(first[1])} like {first[0]}, got {list(outer)}"
            )
    return first[1] if first else ()


def flatten_specs(specs: Nest) -> tuple[list[tuple[Any, ...]], list[TensorSpec], optree.PyTreeSpec]:
    """The paths, leaves and structure of a nest that must hold nothing but specs."""
    paths, leaves, structure = optree.tree_flatten_with_path(specs)
    for path, leaf in zip(paths, leaves, strict=True):
        if not isinstance(leaf, TensorSpec):
            raise TypeError(
                f"{leaf_name('specs', path)} must be a TensorSpec, got {type(leaf).__name__}"
            )
    return paths, leaves, structure


def leaves_like(structure: optree.PyTreeSpec, nest: Nest, name: str) -> list[Any]:
    """What `nest` holds at each leaf of `structure`."""
    try:
        return structure.flatten_up_to(nest)
    except ValueError:
        raise ValueError(
            f"{name} must have the structure {_outline(structure)}, "
            f"got {_outline(optree.tree_structure(nest))}"
        ) from None


def leaf_name(name: str, path: tuple[Any, ...]) -> str:
    """For example `input['image'][0]`."""
    return name + "".join(f"[{key!r}]" for key in path)


def _outline(structure: optree.PyTreeSpec) -> str:
    return str(structure).removeprefix("PyTreeSpec(").removesuffix(")")
