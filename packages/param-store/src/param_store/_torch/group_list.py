"""The list of param groups that a `StoreOptimizer` puts together each time that it is asked."""

from collections.abc import Callable
from typing import Any

from param_store._torch.dense_side import Group

_EDITS = "__setitem__ __delitem__ __iadd__ append extend insert pop remove clear sort reverse"


class GroupList(list[Group]):
    """It hands every edit on to `assign`. A copy or a pickle is a plain list."""

    def __init__(self, groups: list[Group], assign: Callable[[list[Group]], None]) -> None:
        super().__init__(groups)
        self._assign = assign

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)


def _handed_on(name: str) -> Callable[..., Any]:
    def edit(self: GroupList, *args: Any, **kwargs: Any) -> Any:
        edited = list(self)
        result = getattr(edited, name)(*args, **kwargs)
        self._assign(edited)
        list.__setitem__(self, slice(None), edited)
        return self if result is edited else result

    return edit


for _name in _EDITS.split():
    setattr(GroupList, _name, _handed_on(_name))
