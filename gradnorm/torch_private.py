"""The private names of torch that gradnorm relies on, each with the feature that needs it.

A name that a new torch lacks raises when it is used, and says which feature is lost. It never
fails the import.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from operator import attrgetter, methodcaller
from pkgutil import resolve_name
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad


def _lacking(name: str, feature: str) -> RuntimeError:
    return RuntimeError(
        f"gradnorm needs {name} for {feature}, and torch {torch.__version__} has no such name. "
        "Upgrade gradnorm, or use a torch that it supports"
    )


class Missing:
    """Takes the place of a name that this torch lacks."""

    def __init__(self, name: str, feature: str) -> None:
        self.name, self.feature = name, feature

    def fail(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _lacking(self.name, self.feature)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # inspect and doctest probe a module's objects for these
            raise AttributeError(name)
        self.fail()

    __call__ = __instancecheck__ = __contains__ = fail


def find(name: str, feature: str) -> Any:
    """Return the object at a dotted path, or a `Missing` in its place."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return Missing(name, feature)


def _getter(member: str, feature: str) -> Callable[[Any], Any]:
    def get(owner: Any) -> Any:
        try:
            return getattr(owner, member)
        except AttributeError:
            raise _lacking(f"{type(owner).__name__}.{member}", feature) from None

    return get


def require_members(owner: Any, members: Iterable[str], feature: str) -> None:
    """Raise unless `owner` has all of these. For code that works inside one of torch's classes."""
    for member in members:
        _getter(member, feature)(owner)


_FEATURE = "writing gradients"
increment_version = find("torch._C._increment_version", _FEATURE)
version_of = attrgetter("_version")
uncoalesced_values_of, negated_view_of = methodcaller("_values"), methodcaller("_neg_view")
script_type_of = methodcaller("_type")


def renew_tensor_hooks(tensor: Any) -> None:
    """Tell autograd of a tensor's hooks again. For an empty dict of them it would take the GIL."""
    tensor._backward_hooks = tensor._backward_hooks or None


_FEATURE = "telling an eager call from a traced one"
dispatch_stack_size = find("torch._C._len_torch_dispatch_stack", _FEATURE)
has_function_modes = find("torch._C._is_torch_function_mode_enabled", _FEATURE)
is_functorch_active = find("torch._C._are_functorch_transforms_active", _FEATURE)
is_jit_tracing = find("torch._C._is_tracing", _FEATURE)
FakeTensor = find("torch._subclasses.fake_tensor.FakeTensor", _FEATURE)


def is_forward_ad_active() -> bool:
    return bool(forward_ad._current_level >= 0)


_FEATURE = "calls under a tracer or a mode"
ORDERED_EFFECT = find("torch._library.effects.EffectType.ORDERED", _FEATURE)
DeviceContext = find("torch.utils._device.DeviceContext", _FEATURE)
DispatchModeKey = find("torch._C._TorchDispatchModeKey", _FEATURE)
dispatch_mode = find("torch._C._get_dispatch_mode", _FEATURE)
function_modes = find("torch.overrides._get_current_function_mode_stack", _FEATURE)
group_named = find("torch.distributed.distributed_c10d._resolve_process_group", _FEATURE)
is_fake = find("torch._subclasses.fake_tensor.is_fake", _FEATURE)
pre_dispatch_stack_size = find("torch._ops._len_torch_dispatch_stack_pre_dispatch", _FEATURE)
unset_fake_temporarily = find("torch._subclasses.fake_tensor.unset_fake_temporarily", _FEATURE)

_FEATURE = "steps with a GradScaler"
loss_scale_of = _getter("_scale", _FEATURE)
optimizer_states_of = _getter("_per_optimizer_states", _FEATURE)


def set_optimizer_states(scaler: Any, states: dict[int, Any]) -> None:
    scaler._per_optimizer_states = states


def reads_found_inf(optimizer: Any) -> bool:
    """Whether this very object, and not an optimizer inside it, takes a GradScaler's flags."""
    return bool(getattr(optimizer, "__dict__", {}).get("_step_supports_amp_scaling"))


def set_reads_found_inf(optimizer: Any, reads: bool) -> None:
    optimizer._step_supports_amp_scaling = reads


def is_flattened(parameter: Any) -> bool:
    """Whether FSDP1 holds it in a flat parameter, or it is one."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


_FEATURE = "a Clipper's step with gradnorm's AdamW"
_GLOBAL_PRE_HOOKS = find("torch.optim.optimizer._global_optimizer_pre_hooks", _FEATURE)
_GLOBAL_POST_HOOKS = find("torch.optim.optimizer._global_optimizer_post_hooks", _FEATURE)
_pre_hooks_of = _getter("_optimizer_step_pre_hooks", _FEATURE)
is_profiling = find("torch._C._autograd._profiler_enabled", _FEATURE)
_post_hooks_of = _getter("_optimizer_step_post_hooks", _FEATURE)


def step_hooks_of(optimizer: Any) -> list[Any]:
    """Return the hooks that run before or after this optimizer's step."""
    own = *_pre_hooks_of(optimizer).values(), *_post_hooks_of(optimizer).values()
    return [*own, *_GLOBAL_PRE_HOOKS.values(), *_GLOBAL_POST_HOOKS.values()]


ON_NEW_OPTIMIZER = "_patch_step_function"  # each optimizer calls it when constructed or unpickled


def _cells_of_func(function: Any) -> list[Any]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__))
    inner = _cells_of_func(cells["hooked"].cell_contents) if "hooked" in cells else []
    return [cells["func"], *inner]  # gradnorm's AdamW has a second wrapper, as a short cut


def cells_of_own_step(kind: type) -> tuple[Any, list[Any]]:
    """Return the `step` that torch's hooks are around in a class, and the cells that hold it.

    There are none before the class has had an instance.
    """
    wrapper: Any = getattr(kind, "step", None)
    while getattr(wrapper, "hooked", False):
        home = getattr(wrapper, "__globals__", {}).get("__name__")
        if home in ("torch.optim.optimizer", "gradnorm.optim.base"):
            return wrapper.__wrapped__, _cells_of_func(wrapper)
        wrapper = getattr(wrapper, "__wrapped__", None)
    return None, []


# Unlike the public decorator, torch's own does not import Dynamo, which takes a second.
without_dynamo = getattr(torch, "_disable_dynamo", torch.compiler.disable)
_frames = find("torch._C._dynamo.eval_frame", "following a module")


@cache
def never_compile_alone(function: Callable[..., Any]) -> None:
    """Dynamo may still trace it inside another function, which `without_dynamo` would split."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))


_FEATURE = "looking into nested state and outputs"
keystr = find("torch.utils._pytree.keystr", _FEATURE)
tree_flatten_with_path = find("torch.utils._pytree.tree_flatten_with_path", _FEATURE)
tree_leaves = find("torch.utils._pytree.tree_leaves", _FEATURE)

_FEATURE = "following a module"
buffer_dict_of = _getter("_buffers", _FEATURE)
child_dict_of = _getter("_modules", _FEATURE)
parameter_dict_of = _getter("_parameters", _FEATURE)
MODULE_MEMBERS = "_parameters", "_modules", "_buffers"  # for csrc/contents.cpp
unsaved_buffers_of = _getter("_non_persistent_buffers_set", _FEATURE)
forward_pre_hooks = find("torch.nn.modules.module._global_forward_pre_hooks", _FEATURE)


def set_global_hook_test(test: Callable[[], bool]) -> Callable[[], Any]:
    """Replace what torch.compile asks before it warns of global hooks, and return the old one."""
    module: Any = torch.nn.modules.module
    old, module._has_any_global_hook = module._has_any_global_hook, test
    return old


EXPORT = "torch._dynamo.functional_export"  # imported with Dynamo, and so with any optimizer


def wrap_export_capture(wrapper: Callable[..., Any]) -> None:
    """Run a strict export's tracing as `wrapper(trace, ...)`."""
    module, name = resolve_name(EXPORT), "_dynamo_graph_capture_for_export"
    if make := getattr(module, name, None):
        setattr(module, name, lambda *args, **kwargs: partial(wrapper, make(*args, **kwargs)))


def at_trace_time(callback: Callable[[Any], None], module: Any) -> None:
    """While Dynamo traces, call `callback(module)` with the real module, and record nothing."""
    from torch._dynamo.comptime import comptime

    comptime(_call_with_real_module)


def _call_with_real_module(context: Any) -> None:
    callback, module = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("callback", "module")
    )
    if isinstance(real := getattr(module, "value", None), torch.nn.Module):
        callback.get_function()(real)


# These are mapped over thousands of DTensors in each step, so they stay C calls.
local_tensor_of = attrgetter("_local_tensor")
spec_of = attrgetter("_spec")
ranks_of_mesh = attrgetter("_flatten_rank_map")
mesh_placements_and_shape_in = attrgetter("mesh", "placements", "tensor_meta.shape")  # a spec

_FEATURE = "working out which ranks hold what"
comm_hooks_of = _getter("_comm_hooks", _FEATURE)
_composable_states = find("torch.distributed._composable_state._module_state_mapping", _FEATURE)


def composable_modules() -> list[Any]:
    """Return the modules of this process that `fully_shard` and its kin were called on."""
    return list(_composable_states.keys())


def root_mesh_of(mesh: Any) -> Any:
    return mesh._get_root_mesh()


def is_under_join(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


def is_coalescing() -> bool:
    """Whether collectives are being batched, so that one more would join their batch."""
    return bool(torch.distributed.distributed_c10d._world.pg_coalesce_state)


# The methods of a process group that torch.distributed calls. Each torch has some of these names.
_COLLECTIVES = (
    *("allgather", "_allgather_base", "all_gather_single", "gather", "gather_single"),
    *("allreduce", "reduce", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    *("alltoall", "alltoall_base", "all_to_all_single"),
    *("barrier", "monitored_barrier", "broadcast", "scatter"),
)


def watch_collectives(before: Callable[[str, Any], None]) -> Callable[[], None]:
    """Call `before(name, group)` ahead of each collective from Python. Returns what ends that."""
    kind = torch.distributed.ProcessGroup
    originals = {name: method for name, method in vars(kind).items() if name in _COLLECTIVES}

    def watched(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            before(name, self)
            return originals[name](self, *args, **kwargs)

        # For a subclass, pybind11 would call this again without end, unless it has that name.
        method.__code__ = method.__code__.replace(co_name=name)
        never_compile_alone(method)
        return method

    def stop() -> None:
        for name, original in originals.items():
            setattr(kind, name, original)

    for name in originals:
        setattr(kind, name, watched(name))
    return stop


def has_communicator(group: Any, device_type: str) -> bool:
    """Whether a collective would find the group set up. NCCL does that at its first use."""
    backend = group._get_backend(torch.device(device_type))
    return bool(getattr(backend, "_is_initialized", lambda: True)())


_FEATURE = "MasterGrads"
foreach_copy = find("torch._foreach_copy_", _FEATURE)
foreach_types = find("torch.optim.optimizer._foreach_supported_types", _FEATURE)
weight_and_master_versions = attrgetter("model_weight._version", "_version")  # of a master
CONVERT = "_apply"  # the method of a module behind `to`, `float` and the like


def retype_parameter_dict(module: Any, kind: type) -> None:
    vars(module)["_parameters"] = kind(vars(module)["_parameters"])


def is_fsdp2_module(module: Any) -> bool:
    return hasattr(module, "_get_fsdp_state")


def is_fsdp1_wrapper(module: Any) -> bool:
    return "_fsdp_wrapped_module" in child_dict_of(module)


def check_in_compiled_autograd(check: Callable[[Any], None]) -> None:
    """Call `check` with each leaf that compiled autograd traces an accumulation into."""
    tracer = find("torch._dynamo.compiled_autograd.AutogradCompilerInstance", "MasterGrads")
    if not isinstance(tracer, Missing) and (accumulate := getattr(tracer, "accumulate_grad", None)):

        def accumulate_grad(self: Any, leaf: Any, *args: Any, **kwargs: Any) -> Any:
            check(leaf)
            return accumulate(self, leaf, *args, **kwargs)

        tracer.accumulate_grad = torch.compiler.disable(accumulate_grad)


def read_before_compiled_code(owner: Any) -> None:
    """While Dynamo traces, add a guard that reads `owner.is_ready`. The graph does not break."""
    from torch._dynamo.comptime import comptime

    comptime(_guard_owner)


def _guard_owner(tracer: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    owner = tracer.get_local("owner")._i_will_not_complain_if_bc_breaks_VariableTracker()
    install_guard(AttrSource(owner.source, "is_ready").make_guard(GuardBuilder.CONSTANT_MATCH))


_FEATURE = "MasterGrads under DistributedDataParallel"
active_ddp = find("torch.nn.parallel.DistributedDataParallel._get_active_ddp_module", _FEATURE)
autograd_engine = find("torch.autograd.Variable._execution_engine", _FEATURE)
current_autograd_node = find("torch._C._current_autograd_node", _FEATURE)
current_backward_id = find("torch._C._current_graph_task_id", _FEATURE)
find_tensors = find("torch.nn.parallel.distributed._find_tensors", _FEATURE)
is_accumulating_backward = find("torch.autograd._is_checkpoint_valid", _FEATURE)
# master/reducer.py takes the place of a part of DDP. The functions below call these on it.
DDP_MEMBERS = (
    "_build_debug_param_to_name_mapping",
    "_build_params_for_reducer",
    "_comm_hooks",
    "_ddp_init_helper",
    "_delay_all_reduce_params",
    "_post_forward",
    "_remove_autograd_hooks",
    "_set_static_graph",
    "_use_python_reducer",
)
AFTER_FORWARD = "_post_forward"  # the method of DDP that gets the module's output
remove_ddp_hooks = methodcaller("_remove_autograd_hooks")


def averaged_parameters(ddp: Any) -> list[Any]:
    return list(ddp._build_params_for_reducer()[0])


def has_custom_averaging(ddp: Any) -> bool:
    return bool(ddp._comm_hooks or ddp._use_python_reducer or ddp._delay_all_reduce_params)


def rebuild_reducer(ddp: Any) -> None:
    """Build DDP's own reducer again, as it does when it is unpickled."""
    parameters, sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    static_graph, ddp.static_graph = ddp.static_graph, False
    ddp._has_rebuilt_buckets = False
    ddp._ddp_init_helper(parameters, sparse, names, static_graph)
    if static_graph:
        ddp._set_static_graph()
