"""A module that holds a table: what `state_dict` takes of it, and `load_state_dict` gives back."""

from torch import Tensor, nn

from param_store._torch.handles import Table
from spec_core.checks import flag


class TableModule(nn.Module):
    padding_row: Tensor | None

    def __init__(self, table: Table, persistent: bool) -> None:
        super().__init__()
        if not isinstance(table, Table):
            raise TypeError(f"table must come from store.table(...), got {table!r}")
        self.table, self.persistent = table, flag(persistent, "persistent")
        # What `padding_idx` gives where that is not zeros, as after torch's `init.normal_`.
        self.register_buffer("padding_row", None)
