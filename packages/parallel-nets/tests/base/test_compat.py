"""With any private name gone from torch, the package imports and gives the right results."""

import functools
import importlib
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import zoo
from lone import CASES, Lone, loss, network
from oracle import assert_matches, assert_same_state, loop, nodes, randn, reasons, unbatched
from parallel_nets import optim
from parallel_nets._base import compat
from test_zoo import build

FOR_BATCHING = [
    "_C._functorch._vmap_increment_nesting",
    "_C._functorch._vmap_decrement_nesting",
    "_C._functorch.pop_dynamic_layer_stack",
    "_C._functorch.push_dynamic_layer_stack",
    "_C._functorch._add_batch_dim",
    "_C._functorch._unwrap_batched",
    "_C._pop_torch_function_stack",
    "_C._push_on_torch_function_stack",
    "_C._autograd._top_saved_tensors_default_hooks",
    "nn.Module._compiled_call_impl",
    "nn.BatchNorm1d._check_input_dim",
    "Tensor._version",
    "utils.checkpoint._StopRecomputationError",
]
FOR_FUSED_LAYERS = [
    "_C._are_functorch_transforms_active",
    "_C._len_torch_dispatch_stack",
    "_C._is_tracing",
    "_C._is_any_autocast_enabled",
    "autograd.forward_ad._current_level",
]
FOR_GRAPHS = ["utils._pytree.tree_map", "_dynamo.nonstrict_trace"]
OTHERS = [
    "_C._functorch.is_legacy_batchedtensor",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._is_alias_of",
    "_subclasses.fake_tensor.is_fake",
    "_compile._disable_dynamo",
    "autograd._unsafe_preserve_version_counter",
    "utils._python_dispatch._disable_current_modes",
    "_foreach_norm",
    "_foreach_add_",
    "_fused_adam_",
    "_fused_adamw_",
    "nn.modules.module._WrappedHook",
    "nn.modules.batchnorm._BatchNorm",
]
NAMES = [*FOR_BATCHING, *FOR_FUSED_LAYERS, *FOR_GRAPHS, *OTHERS]


def remove(path, patch):
    """As a renaming would, this leaves the thing to torch's own code, and to these tests."""
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, torch)

    def refuse_the_package():
        frame = sys._getframe(2)
        if frame.f_globals.get("__name__", "").startswith("parallel_nets"):
            raise AttributeError(name)

    if isinstance(owner, type):
        held = next(vars(kind)[name] for kind in owner.__mro__ if name in vars(kind))

        class Renamed:
            def __get__(self, instance, kind):
                refuse_the_package()
                return held.__get__(instance, kind) if hasattr(held, "__get__") else held

        patch.setattr(owner, name, Renamed())
        return

    class Without(type(owner)):
        def __getattribute__(self, attribute):
            if attribute == name:
                refuse_the_package()
            return super().__getattribute__(attribute)

    patch.setattr(owner, "__class__", Without)


@pytest.fixture
def without():
    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch:

        def take_away(path):
            remove(path, patch)
            importlib.reload(compat)
            assert compat._find(path, "gone") == "gone"

        yield take_away
    importlib.reload(compat)


def check_results():
    factories = [
        zoo.mlp,
        zoo.Linked,
        zoo.wrapped(lambda: nn.BatchNorm1d(8, momentum=None)),
        zoo.around(lambda m, x: checkpoint(m.a, m.b(x), use_reentrant=False)),
        lambda: nn.LSTM(5, 3),
        zoo.wrapped(zoo.Gate),
        *zoo.EITHER.values(),
    ]
    for factory in factories:
        ensemble, models = build(factory, 3)
        assert_matches(ensemble, models, randn(4, 5))
        x = randn(4, 5)
        torch.testing.assert_close(ensemble.subset([2, 0])(x), loop(models[::-2], x))
        assert_same_state(ensemble, models)
    for name, options in CASES[0], CASES[2]:
        ensemble, models = build(network, 3)
        optimizer, x = getattr(optim, name)(ensemble, **options), randn(4, 5)
        loss(ensemble.subset([1])(x)).backward()
        optimizer.step()
        Lone(models[1], name, options, 1).step(x)
        assert_same_state(ensemble, models)
    hooked = lambda: nn.utils.spectral_norm(nn.Linear(2, 2)).double()  # noqa: E731
    build(hooked, 2)[0].set_member(0, hooked())


@pytest.mark.parametrize("path", NAMES)
@pytest.mark.slow
def test_eager_calls_take_a_plainer_path(path, without):
    without(path)
    check_results()
    (chain, _), (custom, _), x = build(zoo.mlp, 2), build(zoo.Linked, 2), randn(4, 5)
    assert ("_RunBackward" in nodes(chain(x))) == (path not in FOR_FUSED_LAYERS)
    assert reasons(chain) == {"part of a chain of known layers"}
    custom(x)
    expected = f"this release of torch has no torch.{path}" if path in FOR_BATCHING else None
    assert unbatched(custom).get("") == expected


def copy_without(module, name, *rest):
    copied = types.ModuleType(f"copy_of_{module.__name__}")
    vars(copied).update({k: v for k, v in vars(module).items() if not k.startswith("__")})
    if rest:
        setattr(copied, name, copy_without(getattr(module, name), *rest))
    else:
        delattr(copied, name)
    return copied


# Dynamo reads `.grad` of the tensors that it resumes with, which warns.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize(
    "path", [*FOR_GRAPHS, "_compile._disable_dynamo", "_subclasses.fake_tensor.is_fake", NAMES[0]]
)
@pytest.mark.slow
def test_compiled_calls_stay_right(path, without, monkeypatch):
    without(path)
    if path in FOR_GRAPHS:  # Dynamo looks these up on the package's behalf, and uses them itself
        monkeypatch.setattr(compat, "torch", copy_without(torch, *path.split(".")))
    ensemble, models = build(zoo.wrapped(lambda: nn.BatchNorm1d(8)), 3)
    compiler = CompileCounterWithBackend("aot_eager")
    call = torch.compile(lambda x: ensemble.subset([2, 0])(x), backend=compiler)
    reference = functools.partial(loop, models[::-2])
    assert_matches(ensemble, models, randn(4, 5), call=call, reference=reference)
    assert bool(compiler.op_count) == (path not in FOR_GRAPHS)
    routed, x = torch.compile(lambda x: ensemble.route([1, 1], x), backend="aot_eager"), randn(2, 5)
    torch.testing.assert_close(routed(x), models[1](x))


@pytest.mark.slow
def test_the_package_imports_with_all_the_names_deleted():
    deletions = "\n".join(f"del torch.{path}" for path in NAMES if path != "Tensor._version")
    code = f"import torch._dynamo\n{deletions}\nimport parallel_nets"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_other_module_names_a_private_part_of_torch():
    sources = [p for p in Path(compat.__file__).parents[1].rglob("*.py") if p.stem != "compat"]
    assert len(sources) > 30
    private = re.compile(r"\b(?:torch|nn|F|Tensor)(?:\.\w+)*\._[a-zA-Z]\w*")
    assert [name for path in sources for name in private.findall(path.read_text())] == []
