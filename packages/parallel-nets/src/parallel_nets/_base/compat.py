"""Every use of a private torch name, apart from the dicts that any `nn.Module` is made of.

Each is looked up when it is used, and has a plain way around it in case torch no longer has it.
"""

import contextlib
import functools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn

# A module calls the attribute of this name, if it has one, in place of its hooks and `forward`.
CALL_OVERRIDE = "_compiled_call_impl"
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
BACKWARD_HOOK_KIND = "_is_full_backward_hook"
MODULE_INTERNALS = frozenset(vars(nn.Module()))
RNN_CACHES = ("_flat_weights", "_flat_weight_refs")
TENSOR_MARKS = ("_is_param", "_dynamo_static_input_type")  # what torch sets on a model's tensors
TRANSFORM_CACHE = "_cached_x_y"
# Tensors of torch's distributions that lack batch axes, and how many other axes each has.
DISTRIBUTION_AXES = {
    "_unbroadcasted_scale_tril": 2,
    "_unbroadcasted_cov_factor": 2,
    "_unbroadcasted_cov_diag": 1,
    "_capacitance_tril": 2,
}
DLPACK_EXCHANGE = getattr(Tensor, "__dlpack_c_exchange_api__", None)
_OPTIMIZERS: Any = sys.modules[torch.optim.Optimizer.__module__]
_Step = TypeVar("_Step", bound=Callable[..., Any])
_VERSION = operator.attrgetter("_version")
_ABSENT: Any = object()
# Without any of these, no `forward` is batched. `_private` adds those that have no plain form.
_BATCHING_NEEDS = [
    f"nn.Module.{CALL_OVERRIDE}",
    "nn.Module._call_impl",
    "nn.BatchNorm1d._check_input_dim",
    "Tensor._version",
    "utils.checkpoint._StopRecomputationError",
]


def _find(path: str, default: Any = _ABSENT) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        return default


def _private(path: str, plain: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """`torch.<path>`, or else `plain`. The first call puts it in this module, to save a frame."""
    if plain is None:
        _BATCHING_NEEDS.append(path)

    def first_call(*args: Any) -> Any:
        found, scope = _find(path, plain), globals()
        scope.update({name: found for name in list(scope) if scope[name] is first_call})
        return found(*args)

    return first_call


@functools.cache
def why_not_batched() -> str | None:
    missing = [f"torch.{path}" for path in _BATCHING_NEEDS if _find(path) is _ABSENT]
    return f"this release of torch has no {missing[0]}" if missing else None


def _same_storage(a: Tensor, b: Tensor) -> bool:
    try:
        return a.untyped_storage() is b.untyped_storage()
    except NotImplementedError:  # it is sparse, or inside `torch.func`
        return False


# The pieces of torch.vmap, whose own argument handling costs more than a small network.
enter_vmap: Callable[[int, str], int] = _private("_C._functorch._vmap_increment_nesting")
leave_vmap: Callable[[], int] = _private("_C._functorch._vmap_decrement_nesting")
suspend_vmap: Callable[[], Any] = _private("_C._functorch.pop_dynamic_layer_stack")
resume_vmap: Callable[[Any], int] = _private("_C._functorch.push_dynamic_layer_stack")
hide_axis: Callable[[Tensor, int, int], Tensor] = _private("_C._functorch._add_batch_dim")
reveal_axis: Callable[..., tuple[Tensor, int | None]] = _private("_C._functorch._unwrap_batched")
# The older batching that `is_grads_batched` and vectorised Jacobians use.
is_legacy_batched = _private("_C._functorch.is_legacy_batchedtensor", lambda _: True)

pop_function_mode = _private("_C._pop_torch_function_stack")
push_function_mode = _private("_C._push_on_torch_function_stack")
saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks")
shares_memory = _private("_C._is_alias_of", _same_storage)
in_function_mode = _private("_C._is_torch_function_mode_enabled", lambda: True)
_profiler_enabled: Callable[[], bool] = _private("_C._autograd._profiler_enabled", lambda: True)
_will_run = _private("_C._will_engine_execute_node", lambda _: True)
is_tracing = _private("_C._is_tracing", lambda: False)
_dispatch_modes = _private("_C._len_torch_dispatch_stack", lambda: 0)
autocasting = _private("_C._is_any_autocast_enabled", lambda: True)
_is_fake = _private(
    "_subclasses.fake_tensor.is_fake",
    lambda tensor: type(tensor).__name__ in ("FakeTensor", "FunctionalTensor"),
)


def unrelated_errors() -> tuple[type[Exception], ...]:
    """Exceptions that say nothing about whether a layer can be batched."""
    return torch.OutOfMemoryError, MemoryError, torch.utils.checkpoint._StopRecomputationError


def is_wrapped_hook(value: Any) -> bool:
    return type(value).__module__ == nn.Module.__module__ and not isinstance(value, nn.Module)


def global_hooks() -> list[Any]:
    """The dicts of those that run for every module. One that cannot be found counts as in use."""
    return [_find(f"nn.modules.module._global{name}", [None]) for name in CALL_HOOKS]


def is_compiled(module: nn.Module) -> bool:
    return hasattr(module, "_torchdynamo_orig_callable")


def call_plainly(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """The call that `CALL_OVERRIDE` stands in for."""
    return module._call_impl(*args, **kwargs)


def check_norm_input(norm: Any, input: Tensor) -> None:
    norm._check_input_dim(input)


def refresh_rnn(module: nn.Module) -> None:
    """Points an RNN's cached weight list at the tensors that it holds now."""
    state = vars(module)
    names = state.get("_flat_weights_names", state["_parameters"])
    weights = [getattr(module, name, None) for name in names]
    state["_flat_weights"] = weights
    state["_flat_weight_refs"] = [None if w is None else weakref.ref(w) for w in weights]


def distribution_fields(part: Any) -> dict[str, Any]:
    """Those of a distribution or a transform, without the link to an inverse that it makes anew."""
    fields: dict[str, Any] = vars(part)
    if "_inv" not in fields or not isinstance(part, torch.distributions.Transform):
        return fields
    is_inverse = isinstance(part, _find("distributions.transforms._InverseTransform", object))
    return fields if is_inverse else fields | {"_inv": None}


def set_batch_shape(distribution: Any, shape: torch.Size) -> None:
    """The caller checks that this took effect."""
    vars(distribution)["_batch_shape"] = shape
    if isinstance(distribution, torch.distributions.Wishart):
        vars(distribution)["_batch_dims"] = [-1 - axis for axis in range(len(shape))]


@functools.cache
def all_true() -> Any:
    """What distributions ask of a check. Without it, the check is made for each member."""
    return _find("_is_all_true", None)


def gamma_sampler() -> Any:
    """What `Gamma` draws from. Without it, each member draws by itself."""
    return _find("_standard_gamma", None)


def as_parameter(tensor: Tensor) -> Tensor:
    """Makes `tensor` pass `isinstance(tensor, nn.Parameter)`."""
    vars(tensor)["_is_param"] = True
    return tensor


def version(tensor: Tensor) -> int | None:
    """A count of in-place changes, or None if that is unknown. Inference tensors keep none."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", None)


def versions(tensors: Sequence[Tensor]) -> list[int | None]:
    try:
        return list(map(_VERSION, tensors))
    except (AttributeError, RuntimeError):
        return list(map(version, tensors))


def keeping_version(tensor: Tensor) -> contextlib.AbstractContextManager[Any]:
    """A block whose in-place operations on `tensor` do not count as changes."""
    keep = _find("autograd._unsafe_preserve_version_counter", None)
    return contextlib.nullcontext() if keep is None else keep(tensor)


def run_when_ready(node: Any) -> None:
    """Makes an autograd node run as soon as it has its gradients, where the oldest go last."""
    if hasattr(node, "_set_sequence_nr"):
        node._set_sequence_nr(2**62)


def gradients_asked_for(node: Any) -> tuple[bool, ...]:
    """For each tensor that `node` took, whether the running backward needs its gradient."""

    def is_asked_for(earlier: Any) -> bool:
        try:
            return earlier is not None and bool(_will_run(earlier))
        except RuntimeError:  # it is a leaf among the inputs of `autograd.grad`
            return True

    return tuple([is_asked_for(earlier) for earlier, _ in node.next_functions])


def in_checkpoint() -> bool:
    """Whether torch's checkpointing is counting the tensors that get saved."""
    hooks = None if why_not_batched() else saved_tensor_hooks(False)
    return getattr(hooks and hooks[0], "__module__", None) == torch.utils.checkpoint.__name__


def without_tracers() -> contextlib.AbstractContextManager[Any]:
    """A block in which operations on real tensors run, and are not recorded."""
    disable = _find("utils._python_dispatch._disable_current_modes", None)
    return disable() if disable is not None and _dispatch_modes() else contextlib.nullcontext()


def is_traced(tensor: Tensor) -> bool:
    """Whether `tensor` stands in for values that are not there yet."""
    return tensor.is_meta or _is_fake(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether `tensor` has memory of its own, unlike a traced one or one inside `torch.func`."""
    return torch.func.debug_unwrap(tensor, recurse=False) is tensor and not is_traced(tensor)


def runs_plainly() -> bool:
    """Whether it is known that no transform, tracer, autocast or forward mode is at work."""
    try:
        native: Any = torch._C
        return not (
            native._are_functorch_transforms_active()
            or native._len_torch_dispatch_stack()
            or native._is_tracing()
            or autocasting()
            or torch.autograd.forward_ad._current_level >= 0
        )
    except AttributeError:
        return False


def is_untransformed() -> bool:
    """Whether it is known that neither `torch.func` nor forward mode is at work."""
    transforms = _find("_C._are_functorch_transforms_active", lambda: True)
    return not transforms() and _find("autograd.forward_ad._current_level", 0) < 0


def can_read_generators() -> bool:
    """False under a dispatch mode, where a generator's state may not be a real tensor."""
    return not _dispatch_modes()


def without_dispatch(function: Any) -> Callable[..., Any]:
    """A function of `torch.nn.functional` that runs its body even under a function mode."""
    scope = {**vars(F), "has_torch_function": lambda _: False}
    body = types.FunctionType(function.__code__, scope, None, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def resize_parameter(parameter: Tensor, values: Tensor) -> None:
    """Gives `parameter` values of another shape, keeping the object that optimizers hold."""
    parameter.grad = None
    # A graph that is still alive pins the old shape in the gradient accumulator, and only a change
    # of dtype makes autograd drop that.
    other = torch.float64 if values.dtype != torch.float64 else torch.float32
    parameter.data = values.new_empty(0, dtype=other)
    parameter.data = values


# Dynamo may trace the functions from here on, so they cannot use `_private`.


def is_intercepted() -> bool:
    """Whether Dynamo or a dispatch mode must see every operation."""
    return torch.compiler.is_dynamo_compiling() or bool(_dispatch_modes())


def is_profiling() -> bool:
    """Also true under Dynamo, which must meet torch's optimizer code as it knows it."""
    return torch.compiler.is_dynamo_compiling() or _profiler_enabled()


def _has_step_hooks(optimizer: Any) -> bool:
    try:
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
        return bool(
            own
            or _OPTIMIZERS._global_optimizer_pre_hooks
            or _OPTIMIZERS._global_optimizer_post_hooks
        )
    except AttributeError:
        return True


def watched_on_demand(step: _Step) -> _Step:
    """Skips the wrapper that torch puts around `step` unless it is needed: it takes 30 us."""
    watched = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A subclass's own `step` has been given the wrapper.
        needed = (is_profiling() or _has_step_hooks(self)) and type(self).step is call
        return (watched if needed else step)(self, *args, **kwargs)

    vars(call)["hooked"] = True
    return cast(_Step, call)


def norm_each(tensors: list[Tensor]) -> Any:
    if hasattr(torch, "_foreach_norm"):
        return torch._foreach_norm(tensors)
    return list(map(torch.linalg.vector_norm, tensors))


def add_to_each(tensors: list[Tensor], others: list[Tensor]) -> Any:
    if hasattr(torch, "_foreach_add_"):
        return torch._foreach_add_(tensors, others)
    return list(map(Tensor.add_, tensors, others))


def fused_adam(decoupled: bool) -> Callable[..., None] | None:
    return getattr(torch, "_fused_adamw_" if decoupled else "_fused_adam_", None)


def tree_map(function: Callable[[Any], Any], tree: Any, is_leaf: Any = None) -> Any:
    return torch.utils._pytree.tree_map(function, tree, is_leaf=is_leaf)


def can_call_opaquely() -> bool:
    has_trees = hasattr(torch.utils, "_pytree") and hasattr(torch.utils._pytree, "tree_map")
    return has_trees and hasattr(torch._dynamo, "nonstrict_trace")


def call_opaquely(function: Callable[..., Any], *args: Any) -> Any:
    """Under Dynamo, puts the call in the graph without tracing into it."""
    return torch._dynamo.nonstrict_trace(function)(*args)


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


# Breaks the graph and keeps Dynamo out of the call. The public decorator imports Dynamo at once.
call_eagerly: Callable[..., Any] = _find("_compile._disable_dynamo", torch.compiler.disable)(_call)
