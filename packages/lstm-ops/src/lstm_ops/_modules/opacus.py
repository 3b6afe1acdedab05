"""Opacus' validator knows only torch's exact classes, so it lets ours by to fail in backward."""

from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


class RefusesOpacus(nn.Module):
    def register_forward_hook(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        # Opacus sets this just before, on a layer that it has no rule for. It then needs an
        # output of one tensor, which only a subclass's own `forward` may give.
        owner = getattr(self.forward, "__module__", "").partition(".")[0]
        if "ft_compute_sample_grad" in vars(self) and owner == "lstm_ops":
            raise TypeError(
                f"Opacus cannot take per-sample gradients of lstm_ops' {type(self).__name__}, "
                "since its hooks need its own DPLSTM, DPGRU or DPRNN. Put one of those in its "
                "place, or take the gradients by torch.func.vmap(torch.func.grad(...))"
            )
        return super().register_forward_hook(*args, **kwargs)
