import subprocess
import sys

import pytest

import spec_core


def test_the_half_that_a_shard_uses_imports_no_torch():
    code = "from spec_core import checks, files, locks, moved, wire\n"
    code += "import sys; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_every_public_name_loads_and_no_other():
    assert [getattr(spec_core, name).__name__ for name in spec_core.__all__] == spec_core.__all__
    assert set(spec_core.__all__) <= set(dir(spec_core))
    with pytest.raises(AttributeError, match="no attribute 'torch'"):
        _ = spec_core.torch
