"""What a tensor looks like, and how a nest of tensors lies in one buffer.

The modules `checks`, `wire`, `files`, `moved`, `locks`, `containers`, `global_generators` and
`comparing` serve the other Quartet packages and are not public. All but the last three import no
torch, so the names below load at first use.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spec_core._bounded import BoundedTensorSpec
    from spec_core._dtypes import DTypeInfo, dtype_from_wire, dtype_info
    from spec_core._layout import Layout
    from spec_core._nests import check_nest, flatten, map_nest, specs_of
    from spec_core._specs import TensorSpec

__all__ = [
    "BoundedTensorSpec",
    "DTypeInfo",
    "Layout",
    "TensorSpec",
    "check_nest",
    "dtype_from_wire",
    "dtype_info",
    "flatten",
    "map_nest",
    "specs_of",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in __all__:
            for module in ("_dtypes", "_specs", "_bounded", "_nests", "_layout"):
                if value := getattr(_import_module(f"{__name__}.{module}"), name, None):
                    return globals().setdefault(name, value)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
