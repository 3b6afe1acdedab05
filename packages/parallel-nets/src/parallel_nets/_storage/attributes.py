"""Decides which plain attributes are stored once and which for each member, and copies them.

An attribute is stored once, as a setting, while the members' values are alike to the last detail.
Attributes that lead to one mutable object are always stored in the same way, so that within a
member they go on sharing it. An object that all members were given stays common to them all.
"""

import functools
import types
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from parallel_nets._base import compare, compat, objects
from parallel_nets._storage import tags
from parallel_nets._storage.blueprint import STATEFUL, BaseLayer, Blueprint, Unset

Key: TypeAlias = tuple[Blueprint, str]
# A layer's hooks are stored once. If they have state, this attribute has (group, key, hook) too.
HOOKS = "_hooks_with_state"


def is_state(kind: type, name: str) -> bool:
    return name not in compat.MODULE_INTERNALS and name not in compare.labels(kind)


def stateful(blueprint: Blueprint) -> list[str]:
    """The settings that a `forward` could change without assigning to them."""
    names = STATEFUL.get(blueprint)
    if names is None:
        names = STATEFUL[blueprint] = [
            name
            for name, value in blueprint.settings.items()
            if is_state(blueprint.kind, name) and _outlasts_calls(value)
        ]
    return names


def _outlasts_calls(value: Any) -> bool:
    """Whether `value` has a mutable part beside those that lead to a layer, which calls copy."""
    graph = objects.reach([value])
    layers = [key for key, (part, _) in graph.items() if objects.is_layer(part)]
    copied = objects.leading_to(graph, layers)
    return any(key not in copied and objects.is_mutable(x) for key, (x, _) in graph.items())


def own_state(layers: Iterable[BaseLayer], index: int) -> dict[Key, Any]:
    return {
        (layer._blueprint, name): values[index]
        for layer in layers
        for name, values in layer._blueprint.own.items()
        if is_state(layer._blueprint.kind, name)
    }


def shared_state(layers: Iterable[BaseLayer]) -> dict[Key, Any]:
    blueprints = [layer._blueprint for layer in layers]
    return {(b, name): b.settings[name] for b in blueprints for name in stateful(b)}


def structure(layers: Iterable[BaseLayer]) -> dict[int, Any]:
    """The modules and tensors of the ensemble by id, which attributes refer to but do not own."""
    found: dict[int, Any] = {}
    for layer in layers:
        for group in ("_modules", "_parameters", "_buffers"):
            found.update((id(x), x) for x in vars(layer)[group].values() if x is not None)
    return found


def common(layers: Iterable[BaseLayer]) -> dict[int, Any]:
    return {id(value): value for layer in layers for value in layer._blueprint.common}


def _entangled(held: dict[Key, set[int]], keys: set[Key]) -> set[Key]:
    """`keys`, and the attributes that share a mutable object with them."""
    while True:
        taken = set().union(*(held.get(key, ()) for key in keys))
        more = {key for key, ids in held.items() if not ids.isdisjoint(taken)} - keys
        if not more:
            return keys
        keys = keys | more


@torch.inference_mode(False)  # the copies outlive the call
def separate(
    layers: Sequence[BaseLayer], keys: set[Key], keeper: int, size: int, earlier: dict[int, Any]
) -> set[Key]:
    """Gives each member its own copy of the settings `keys`, and returns all that it separated.

    Member `keeper` gets the objects themselves. The others' tensors are copies of `earlier`'s.
    """
    fixed = structure(layers) | common(layers)
    held = {key: set(objects.mutables([x], fixed)) for key, x in shared_state(layers).items()}
    ordered = list(_entangled(held, keys))
    values = [blueprint.settings.get(name, Unset) for blueprint, name in ordered]
    rows = []
    for i in range(size):
        memo = fixed | {
            key: tensor.clone().requires_grad_(original.requires_grad)
            for key, (original, tensor) in earlier.items()
        }
        rows.append(values if i == keeper else _copy(values, memo))
    for (blueprint, name), *column in zip(ordered, *rows, strict=True):
        blueprint.own[name] = column
        blueprint.settings.pop(name, None)
        blueprint.outdate_plans()
    return set(ordered)


def _copy(values: list[Any], memo: dict[int, Any]) -> list[Any]:
    for key, (value, _) in objects.reach(values, memo).items():
        if objects.is_layer(value):
            memo.setdefault(key, value)
    return objects.copy_values(values, memo)


def select_own(layers: Sequence[BaseLayer], indices: list[int]) -> None:
    """Keeps the values of the members `indices`. A member that comes again gets copies."""
    fixed = structure(layers) | common(layers)
    rows = []
    for position, i in enumerate(indices):
        row = own_state(layers, i)
        if i in indices[:position]:
            row = dict(zip(row, _copy(list(row.values()), dict(fixed)), strict=True))
        rows.append(row)
    for layer in layers:
        for name, values in layer._blueprint.own.items():
            key = layer._blueprint, name
            values[:] = [row.get(key, values[i]) for row, i in zip(rows, indices, strict=True)]


def _replacements(pairs: Iterable[tuple[BaseLayer, nn.Module]]) -> dict[int, Any]:
    """From the id of each part of a plain member to the ensemble's part."""
    found: dict[int, Any] = {}
    for layer, module in pairs:
        found[id(module)] = layer
        for group in ("_modules", "_parameters", "_buffers"):
            for name, part in vars(module)[group].items():
                if part is not None:
                    found[id(part)] = vars(layer)[group][name]
    return found


def _copy_member(held: dict[Key, Any], memo: dict[int, Any], parts: dict[int, Any]) -> list[Any]:
    """Copies of one member's attributes, in which the ensemble's `parts` stand for its own."""
    values: list[Any] = []
    for (blueprint, name), value in held.items():
        if name in compare.labels(blueprint.kind):
            values.append(None)
            continue
        references = list(compare.links(value, parts))
        if any(references) and name in blueprint.tags:  # such as a loader, which no call needs
            values.append(tags.Uncopied(f"{blueprint.kind.__name__}.{name}"))
            continue
        if any(references):
            raise ValueError(
                f"{blueprint.kind.__name__}.{name} is a function that closes over its own module, "
                "so a copy would go on using the original's weights; make it a method"
            )
        if references and name not in blueprint.linked:
            blueprint.linked.append(name)
        if references and isinstance(value, types.MethodType):
            # A method is pickled by its name, which a stacked layer does not have.
            value = functools.partial(value.__func__, value.__self__)
        elif isinstance(value, Tensor) and id(value) not in memo:
            memo[id(value)] = value.detach().clone()
        values.append(value)
    copies = objects.copy_values(values, memo)
    return [
        value if name in compare.labels(blueprint.kind) else copied
        for ((blueprint, name), value), copied in zip(held.items(), copies, strict=True)
    ]


def _attributes(
    pairs: Iterable[tuple[BaseLayer, nn.Module]], models: Iterable[dict[str, Any]]
) -> dict[Key, Any]:
    """`models` has each layer's stored hooks, whose keys the module's hooks take."""
    found: dict[Key, Any] = {}
    for (layer, module), model in zip(pairs, models, strict=True):
        held = compare.attributes(module)
        hooks = [
            (group, *entry)
            for group in compat.CALL_HOOKS
            for entry in zip(model.get(group, ()), held[group].values(), strict=False)
        ]
        for name, value in tags.read(vars(module)).items():
            layer._blueprint.note_tag(name)
            held[name] = value
        held |= {HOOKS: tuple(hooks)} if hooks else {}
        found.update(((layer._blueprint, name), value) for name, value in held.items())
    return found


def install_hooks(state: dict[str, Any]) -> None:
    """Gives a real module, whose `__dict__` is `state`, its member's own hooks."""
    hooks = state.pop(HOOKS)
    for group, key, hook in hooks if type(hooks) is tuple else ():
        if state[group].get(key, hook) is not hook:
            state[group] = state[group].copy()
            state[group][key] = hook


def _needs_own(value: Any, stop: dict[int, Any]) -> bool:
    """Whether `value` has state that could not be handed out to the members later."""
    graph = objects.reach([value], stop)
    opaque = (key not in stop and objects.is_opaque(x) for key, (x, _) in graph.items())
    return any(opaque) or bool(objects.enclosed(graph, stop))


def _common_objects(
    rows: list[dict[Key, Any]], parts: list[dict[int, Any]], members: Sequence[nn.Module]
) -> dict[int, Any]:
    """The objects that all members hold. One module that is given n times shares few of them."""
    roots = [
        [x for (b, name), x in row.items() if is_state(b.kind, name) and not isinstance(x, Tensor)]
        for row in rows
    ]
    first = objects.reach(roots[0], parts[0])
    found = {
        key: value
        for key, (value, _) in first.items()
        if key not in parts[0] and (objects.is_mutable(value) or objects.has_fields(value))
    }
    if all(member is members[0] for member in members):
        live = {key: value for key, value in found.items() if objects.is_live(value)}
        return live | objects.enclosed(first, parts[0])
    for held, stop in zip(roots[1:], parts[1:], strict=True):
        if found:
            others = objects.reach(held, stop)
            found = {key: value for key, value in found.items() if key in others}
    return found


def gather(built: list[tuple[BaseLayer, Sequence[nn.Module]]]) -> None:
    """Fills the empty blueprint of each layer from the members' modules. The root comes first."""
    root, members = built[0]
    pairs = [[(layer, modules[i]) for layer, modules in built] for i in range(len(members))]
    firsts = [vars(modules[0]) for _, modules in built]
    rows, parts = [_attributes(row, firsts) for row in pairs], list(map(_replacements, pairs))
    given = _common_objects(rows, parts, members)
    stop = parts[0] | given
    for key in [key for key in rows[0] if key[1] == HOOKS]:
        if not objects.mutables([rows[0][key]], stop):
            for row in rows:
                del row[key]
    places = list(map(compare.places, members))
    comparisons = [compare.Comparison(places[0], other) for other in places]

    def is_own(key: Key) -> bool:
        (blueprint, name), values = key, [row.get(key, Unset) for row in rows]
        if not is_state(blueprint.kind, name):
            return name not in compat.MODULE_INTERNALS
        if any(
            isinstance(x, Tensor) and id(x) not in p for x, p in zip(values, parts, strict=True)
        ):
            return True
        if name in root._blueprint.ignored and objects.mutables(values[:1], stop):
            return True  # so that a `forward` that writes to it can stay batched
        alike = all(c.same(values[0], x) for c, x in zip(comparisons[1:], values[1:], strict=True))
        return not alike or _needs_own(values[0], stop)

    every = list({key: None for row in rows for key in row})
    held = {
        key: set(objects.mutables([value], stop))
        for key, value in rows[0].items()
        if is_state(key[0].kind, key[1])
    }
    own = _entangled(held, set(filter(is_own, every)))
    shared = {key: x for key, x in given.items() if objects.is_live(x)}
    memo = parts[0] | shared
    copies = objects.copy_values(list(given.values()), memo)
    shared = dict(zip(given, copies, strict=True))
    root._blueprint.common = copies
    for i, row in enumerate(rows):
        wanted = {key: value for key, value in row.items() if key in own or not i}
        copies = _copy_member(wanted, parts[i] | shared, parts[i])
        for (blueprint, name), value in zip(wanted, copies, strict=True):
            if (blueprint, name) in own:
                blueprint.own.setdefault(name, [Unset] * len(rows))[i] = value
            else:
                blueprint.settings[name] = value


def adopt(pairs: list[tuple[BaseLayer, nn.Module]], index: int, size: int) -> None:
    """Gives member `index` the attributes of a plain member, whose modules are in `pairs`."""
    layers = [layer for layer, _ in pairs]
    blueprints = [layer._blueprint for layer in layers]
    ignored = blueprints[0].ignored
    stored = [b.settings if HOOKS in b.settings or HOOKS in b.own else {} for b in blueprints]
    row, parts = _attributes(pairs, stored), _replacements(pairs)
    paths = {key: str(id(part)) for key, part in parts.items()}
    comparison = compare.Comparison({id(part): str(id(part)) for part in parts.values()}, paths)
    differing = {
        (blueprint, name)
        for (blueprint, name), value in row.items()
        if is_state(blueprint.kind, name)
        and name not in blueprint.own
        and (name in ignored or not isinstance(value, types.MethodType))
        and not comparison.same(blueprint.settings.get(name, Unset), value)
    }
    differing |= {
        (b, name) for b in blueprints for name in (*b.tags, *ignored) if name in b.settings
    } - row.keys()
    if differing:
        separate(layers, differing, index, size, {})
    wanted = {(b, name): value for (b, name), value in row.items() if name in b.own}
    copies = dict(zip(wanted, _copy_member(wanted, parts | common(layers), parts), strict=True))
    for layer in layers:
        for name, values in layer._blueprint.own.items():
            values[index] = copies.get((layer._blueprint, name), Unset)
