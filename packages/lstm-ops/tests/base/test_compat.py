"""A torch that lacks one of the private names."""

from operator import attrgetter

import pytest
import torch

from lstm_ops import LSTM
from lstm_ops._backends.cuda import cudnn
from support import close, on_the_twin, run_python, with_gradients

NEEDED = [
    "_C._are_functorch_transforms_active",
    "_C._dispatch_tls_is_dispatch_key_included",
    "_C._functorch.get_interpreter_stack",
    "_C._functorch.is_legacy_batchedtensor",
    "_C._has_storage",
    "_C._is_torch_function_mode_enabled",
    "_C._is_tracing",
    "_C._len_torch_dispatch_stack",
    "autograd.forward_ad._current_level",
    "overrides._get_current_function_mode_stack",
]
FOR_CUDNN = ["_cudnn_rnn", "_cudnn_rnn_flatten_weight"]
KEEP_GRAPH = "_C._autograd._get_current_graph_task_keep_graph"
OTHERS = [*FOR_CUDNN, KEEP_GRAPH, "utils._pytree._register_namedtuple"]


@pytest.mark.slow
def test_without_any_one_name_the_package_imports_and_is_right():
    """A child for each name, forked before the package is imported."""
    source = f"""
        import operator, os, warnings, torch
        warnings.filterwarnings("ignore", ".*use of fork")
        torch.set_num_threads(1)
        theirs, x = torch.nn.LSTM(3, 4), torch.randn(5, 2, 3, requires_grad=True)
        y = theirs(x)[0]
        expected = y, torch.autograd.grad(y.sum(), x)

        def run_without(name):
            path, _, last = name.rpartition(".")
            delattr(operator.attrgetter(path)(torch) if path else torch, last)
            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("always")
                import lstm_ops
                ours = lstm_ops.LSTM(3, 4)
                ours.load_state_dict(theirs.state_dict())
                ours.forward(x, lengths=[5, 1])  # torch's own `__call__` uses one of the names
                y = ours.forward(x)[0]
                torch.testing.assert_close((y, torch.autograd.grad(y.sum(), x)), expected)
            assert all(last in str(warning.message) for warning in seen)
            print(len(seen), "Layer" in y.grad_fn.name(), sep=",", flush=True)

        for name in {[*NEEDED, *OTHERS]}:
            if not (pid := os.fork()):
                run_without(name)
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0, name
    """
    assert run_python(source) == ["1,False"] * len(NEEDED) + ["0,True"] * len(OTHERS)


@pytest.mark.slow
def test_without_a_needed_name_an_exported_program_says_why_it_cannot_run():
    source = """
        import warnings, torch, lstm_ops
        warnings.simplefilter("ignore")
        del torch._C._functorch.is_legacy_batchedtensor
        x, h, w = torch.ones(1, 1, 1), torch.ones(1, 1), torch.ones(4, 1)
        options = False, False, 0.0, None, False, None, False
        try:
            torch.ops.lstm_ops.forward(x, h, h, w, w, *[None] * 11, *options, False)
        except RuntimeError as error:
            print("update lstm-ops" in str(error))
    """
    assert run_python(source) == ["True"]


@pytest.mark.cudnn(only=True)
@pytest.mark.filterwarnings("ignore:lstm-ops could not run its layers on cuDNN .AttributeError")
@pytest.mark.parametrize("name", [*FOR_CUDNN, KEEP_GRAPH])
def test_cuda_without_a_name_for_cudnn(launches, monkeypatch, name):
    path, _, last = name.rpartition(".")
    monkeypatch.delattr(attrgetter(path)(torch) if path else torch, last)
    cudnn._layout.cache_clear()
    lstm, x = LSTM(7, 3), torch.randn(2, 3, 7, requires_grad=True)
    actual = with_gradients(lstm(x), [x, *lstm.parameters()])
    assert launches[-1] == ("cudnn_backward" if name == KEEP_GRAPH else "loop_backward")
    with on_the_twin():
        close(actual, with_gradients(lstm(x), [x, *lstm.parameters()]))
