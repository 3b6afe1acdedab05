"""What a tensor looks like, and how a nest of tensors lies in one buffer."""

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
