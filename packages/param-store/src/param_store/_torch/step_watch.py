"""Notices a layer that keeps getting gradients which no step applies."""

from param_store._base.errors import warn

_PASSES_WITHOUT_OPTIMIZER = 3  # a trial pass or two may come before the optimizer is made
_PASSES_WITH_OPTIMIZER = 128  # few programs accumulate or skip this many


class StepWatch:
    """Counts the rounds of forward and backward since a step last took the layer's gradient."""

    def __init__(self) -> None:
        self.has_optimizer = False
        self._reached = self._told_untrained = self._told_held = False
        self._passes = self._pushes = 0
        self._dropped = 0  # the first of those passes, whose gradients are gone

    def backward(self) -> None:
        self._reached = True

    def stepped(self) -> None:
        self._reached, self._passes, self._dropped = False, 0, 0

    def zeroed(self) -> None:
        self._dropped = self._passes + self._reached

    def forward(self, table: str, pushes_by_hand: int) -> None:
        if pushes_by_hand != self._pushes:
            self._pushes = pushes_by_hand
            self.stepped()
        if not self._reached:
            return
        self._reached = False
        self._passes += 1
        held = self._passes - self._dropped
        if not self.has_optimizer:
            if self._passes >= _PASSES_WITHOUT_OPTIMIZER:
                remedy = "Torch's optimizers cannot: step a param_store.StoreOptimizer(model) too"
                self._tell_untrained(table, remedy)
        elif self._dropped >= _PASSES_WITH_OPTIMIZER:
            remedy = "Call step() of its StoreOptimizer after backward() and before zero_grad()"
            self._tell_untrained(table, remedy)
        elif held > _PASSES_WITH_OPTIMIZER and not (self._told_held or self._told_untrained):
            # A long accumulation and a forgotten step look the same, so this is true of both.
            self._told_held = True
            warn(
                f"the gradients of {held} backward passes are waiting for a step of table "
                f"{table!r}. If you accumulate that many, all is well and none is lost. Otherwise "
                "call step() of its StoreOptimizer, since the rows do not change until then"
            )

    def _tell_untrained(self, table: str, remedy: str) -> None:
        if not self._told_untrained:
            self._told_untrained = True
            warn(
                f"the rows of table {table!r} are not being trained: no step has applied the "
                f"gradients of its layer's last {self._passes} backward passes. {remedy}, or "
                "freeze the layer with requires_grad_(False)"
            )
