"""Notices a model that was frozen through its parameters, which passes its store layers by."""

from torch import nn

from param_store._base.errors import warn
from param_store._torch.layers import StoreLayer
from param_store._torch.stand_ins import StandIn


def warn_if_left_unfrozen(module: nn.Module, is_inside_frozen: bool = False) -> None:
    """Of each layer that trains though the nearest module around it with parameters is frozen."""
    flags = [p.requires_grad for p in module.parameters() if not isinstance(p, StandIn)]
    is_frozen = not any(flags) if flags else is_inside_frozen
    if not isinstance(module, StoreLayer):
        for child in module.children():
            warn_if_left_unfrozen(child, is_frozen)
        return
    is_meant = module._was_switched or not module._is_original  # a copy trains with its original
    if is_frozen and module._anchor.requires_grad and not is_meant:
        warn(
            f"the rows of table {module.table.name!r} will be trained, though the parameters "
            "around their layer are frozen. Call requires_grad_(False) on the layer to freeze them "
            "too, or requires_grad_(True) if they are meant to train"
        )
