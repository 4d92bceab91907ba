"""Every private name of torch's that wavenorm uses, so that a new torch has one file to break."""

import contextlib
import operator
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch
from torch import _C
from torch._compile import _disable_dynamo
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.nn.modules import batchnorm, instancenorm, module
from torch.utils import _contextlib, _device, _python_dispatch, _pytree

_Function = TypeVar("_Function", bound=Callable[..., object])

pytree = _pytree
BatchNorm = batchnorm._BatchNorm
InstanceNorm = instancenorm._InstanceNorm
WrappedHook = module._WrappedHook

# The state that decides which way a call goes. Their public wrappers, where they have any, cost host time.
any_autocast = _C._is_any_autocast_enabled
count_dispatch_modes = _C._len_torch_dispatch_stack
has_function_mode = _C._is_torch_function_mode_enabled
is_jit_tracing = _C._is_tracing
is_legacy_batched = _C._functorch.is_legacy_batchedtensor
function_modes = torch.overrides._get_current_function_mode_stack
DeviceContext = _device.DeviceContext
DisableTorchFunction = _C.DisableTorchFunction
no_torch_function = _C._disabled_torch_function_impl
disable_dynamo = _disable_dynamo
increment_versions = _C._increment_version
# Inductor's allocator for the current GPU, which skips the dispatcher and takes half of `torch.empty`'s time.
empty_strided_cuda = _C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
view_base, version_of = operator.attrgetter("_base"), operator.attrgetter("_version")
copy_each = torch._foreach_copy_
addmm_activation = torch._addmm_activation
unsafe_view = torch.ops.aten._unsafe_view.default
sleep_on_gpu = torch.cuda._sleep
# A build for the CPU has neither.
current_device: Any = _C._cuda_getDevice if torch.backends.cuda.is_built() else None
current_raw_stream: Any = _C._cuda_getCurrentRawStream if torch.backends.cuda.is_built() else None

# What tracing and graph rewriting use.
FakeTensor, FakeTensorMode = fake_tensor.FakeTensor, fake_tensor.FakeTensorMode
DispatchMode = _python_dispatch.TorchDispatchMode
is_wrapper_subclass = _python_dispatch.is_traceable_wrapper_subclass
is_erased = operator.attrgetter("_erased")
EnableTorchFunction = _C._EnableTorchFunction
set_forward_ad_enabled, is_forward_ad_enabled = forward_ad._set_fwd_grad_enabled, _C._is_fwd_grad_enabled
saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks
DecoratorContextManager = _contextlib._DecoratorContextManager
OPERATOR_TYPES = torch._ops.OperatorBase, torch._ops.OpOverloadPacket
# The namespace behind `torch.add` and its like, and the `__module__` of the other operators' bindings.
VariableFunctions = _C._VariableFunctions
NN, LINALG, SPECIAL, FFT = "torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"
ATEN, OWN_OPS = "torch._ops.aten", "torch._ops.wavenorm"
# Dynamo's higher-order ops for a checkpointed region, and for a function that it does not trace.
CHECKPOINT_OP, OPAQUE_OPS = "tag_activation_checkpoint", ("flat_apply", "invoke_leaf_function")
ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD = "_enter_autocast", "_exit_autocast", "_set_grad_enabled"
# The calls by which a graph enters a `torch.func` transform.
TRANSFORMS = tuple(f"_{name}_increment_nesting" for name in ("vmap", "grad", "jvp"))
# How the names of calls start that take no tensor, and yet change no state.
INERT_CALLS = ("_log_api", "_check", "_assert", "sym_", "_constrain")
_CUDAGRAPH_TREES = "torch._inductor.cudagraph_trees"
_LOWERING = "torch._inductor.lowering"
_CUSTOM_CODEGEN = "torch._inductor.codegen.custom_extern_kernel_codegen"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)
_MODULE_CALL = module.Module._wrapped_call_impl, module.Module._call_impl


def tensor_guard(tensors: Collection[torch.Tensor]) -> Callable[..., bool]:
    """Return Dynamo's test for tensors like these, which keeps none of them alive.

    It compares classes, dtypes, devices, shapes, strides, `requires_grad` and dispatch keys. Those last show
    autocast, and values that are negated lazily.
    """
    guards: Any = _C._dynamo.guards.TensorGuards
    sizes, strides = [[*each.shape] for each in tensors], [[*each.stride()] for each in tensors]
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def has_global_hooks() -> bool:
    """Return whether some hook runs for every module."""
    return any(map(vars(module).get, _GLOBAL_HOOKS))


def call_override(layer: torch.nn.Module) -> str | None:
    """Say how calling a module does more than its class's `forward`, if it does."""
    own, kind = vars(layer), type(layer)
    if any(map(own.get, _HOOKS)) or has_global_hooks():
        return "has hooks"
    if "forward" in own:
        return "has a forward of its own"
    if own.get("_compiled_call_impl") is not None:
        return "is compiled"
    if (kind.__call__, kind._call_impl) != _MODULE_CALL or "_call_impl" in own:
        return "has a __call__ of its own"
    return None


def aten_parameters(target: Any) -> list[str] | None:
    """Name an ATen operator's parameters, or return None for any other callable."""
    if isinstance(target, torch._ops.OpOverload) and target.namespace == "aten":
        return [each.name for each in target._schema.arguments]
    return None


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    """Compute on real tensors, whatever is tracing."""
    with _python_dispatch._disable_current_modes(), DisableTorchFunction(), _C._DisableFuncTorch():
        yield


@contextlib.contextmanager
def on_fake_tensors(tensors: Iterator[Any]) -> Iterator[None]:
    """Compute on example values, in the mode of the first of them."""
    from torch._dispatch.python import enable_python_dispatcher

    mode = next(
        (each.fake_mode for each in tensors if isinstance(each, FakeTensor)), contextlib.nullcontext()
    )
    with _python_dispatch._disable_current_modes(), mode, enable_python_dispatcher():
        yield


@contextlib.contextmanager
def quiet_tracing() -> Iterator[None]:
    """Hide the warnings and logged failures of a call that the user did not make."""
    disabled, fake_tensor.log.disabled = fake_tensor.log.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        fake_tensor.log.disabled = disabled


def without_guards(tensors: Iterator[Any]) -> Any:
    """Return a context in which a question about some example values' sizes leaves no trace."""
    shapes = next((each.fake_mode.shape_env for each in tensors if isinstance(each, FakeTensor)), None)
    return shapes.suppress_guards() if shapes else contextlib.nullcontext()


def can_guard(symbol: Any) -> bool:
    """Return whether a symbolic number has a value that the graph may come to depend on."""
    node = symbol.node
    return node.expr.is_number or (node.has_hint() and not node.shape_env._suppress_guards_tls())


def storage_id(tensor: torch.Tensor) -> int:
    """Identify a tensor's storage. Under a `torch.func` transform, that is the wrapped tensor's."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()._cdata


def transformed() -> bool:
    """Return whether a `torch.func` transform or forward-mode autograd is active."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def runs_while_compiling(function: _Function) -> _Function:
    """Do what `torch.compiler.assume_constant_result` does, without seconds of importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@runs_while_compiling
def has_autocast_rule(op: str, device_type: str) -> bool:
    """Return whether autocast casts the arguments of an ATen op on a kind of device."""
    key = f"Autocast{device_type.upper()}"
    return hasattr(_C.DispatchKey, key) and _C._dispatch_has_kernel_for_dispatch_key(op, key)


def shard_types() -> Any:
    """Return DTensor's placements that shard an axis. Flattening one into a slower axis makes the second."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    return Shard, _StridedShard


def replicates_implicitly() -> bool:
    """Return whether a plain tensor stands for a replicated DTensor, as under `implicit_replication`."""
    from torch.distributed.tensor import DTensor

    return DTensor._op_dispatcher._allow_implicit_replication


def keep_saved_buffers() -> None:
    """Stop compiled backward passes from overwriting what forward saved, so that they can run twice."""
    from torch._functorch import config

    config.donated_buffer = False


def allow_recompiling() -> Any:
    """Return a context in which Dynamo compiles a function for many shapes, or else raises."""
    from torch._dynamo import config as dynamo_config

    return dynamo_config.patch(recompile_limit=256, fail_on_recompile_limit_hit=True)


def eager_capture() -> Any:
    """Return a context in which Dynamo guards all that eager code could notice, and sets no limits."""
    from torch._dynamo import config as dynamo_config
    from torch.fx.experimental import _config as shapes_config

    stack = contextlib.ExitStack()
    guards = {"skip_nnmodule_hook_guards": False, "skip_fsdp_guards": False, "specialize_float": True}
    limits = {"recompile_limit": 256, "accumulated_recompile_limit": 256, "suppress_errors": False}
    # NumPy's random numbers would otherwise come from torch's generator.
    others = {"optimize_ddp": False, "error_on_recompile": False, "use_numpy_random_stream": True}
    # Marking each call for the profiler costs the host a tenth of what the guards do.
    others |= {"record_runtime_overhead": False}
    # `swap_tensors`, which `Module.to` may use, refuses a parameter that has a weak reference.
    others |= {"invalidate_compile_context_weakrefs": True}
    stack.enter_context(dynamo_config.patch({**guards, **limits, **others}))
    # Sizes that happen to be equal at the first call must not become one symbol.
    stack.enter_context(shapes_config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
    return stack


def run_without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs what Dynamo has compiled of another, or else that one itself."""
    from torch._dynamo import run

    return run(function)


def resolves_super(frame: types.FrameType | None) -> bool:
    """Return whether a frame is Dynamo's search for the class that `super()` stands for."""
    return frame is not None and frame.f_code.co_qualname == "SuperVariable._resolved_getattr_and_source"


def has_stance() -> bool:
    """Return whether `torch.compiler.set_stance` has changed what compiling does."""
    from torch._dynamo import eval_frame

    return eval_frame._stance.stance != "default" or eval_frame._stance.backend is not None


def traceable_int(number: int) -> Any:
    """Return an int as an object, by which a `ShapesCollection` can mark it as dynamic."""
    return torch.export.dynamic_shapes._IntWrapper(number)


def in_backward() -> bool:
    """Return whether autograd's engine is running this thread's code."""
    return _C._current_graph_task_id() != -1


def inductor() -> Any:
    """Return Inductor's package, with its `config`. Importing it takes seconds."""
    from torch import _inductor

    return _inductor


def optimizes_layout(graph: torch.fx.Graph, is_inference: bool) -> bool:
    """Return whether Inductor would run the convolutions of a graph of ATen's ops channels-last."""
    from torch._inductor.graph import GraphLowering

    return GraphLowering.decide_layout_opt(torch.fx.GraphModule({}, graph), is_inference=is_inference)


def custom_passes() -> Any:
    """Return the module that has Inductor's `CustomGraphPass` and `get_hash_for_files`."""
    from torch._inductor import custom_graph_pass

    return custom_graph_pass


def is_whole_graph(graph: torch.fx.Graph) -> bool:
    """Return whether Dynamo gave a graph to a backend, as opposed to a region of one or an exported one."""
    return hasattr(graph.owning_module, "compile_subgraph_reason")


def inherit_source(new: Any, old: Any, attribute: str | None) -> None:
    """Say that a graph's input is another's, or an attribute of it, and as static for CUDA graphs."""
    from torch._dynamo.source import AttrSource

    source = getattr(old, "_dynamo_source", None)
    new._dynamo_source = AttrSource(source, attribute) if source and attribute else source
    new.meta["tensor_dict"] = old.meta.get("tensor_dict", {})


def with_graph(module: torch.fx.GraphModule, graph: torch.fx.Graph) -> torch.fx.GraphModule:
    """Return a module with another graph, and with all that Dynamo has noted on this one."""
    new = torch.fx.GraphModule(module, graph)
    vars(new).update(vars(module) | vars(new), meta=module.meta)
    return new


def compile_fx(*args: Any, **kwargs: Any) -> Any:
    """Compile one of Dynamo's graphs with Inductor."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(*args, **kwargs)


def replace_in_inductor(op: Any, module: str, factory: str) -> None:
    """Make Inductor's Python code call `factory(*texts, static)(*lists)` for `op(*lists, *texts)`.

    The factory runs once, as the code loads. `static` says that no size or stride is symbolic. This does
    nothing until Inductor is imported.
    """
    registry, name = sys.modules.get(_CUSTOM_CODEGEN), f"torch.ops.{op}"
    if registry is None or name in registry.CUSTOM_EXTERN_KERNEL_CODEGEN:
        return

    def write(node: Any, writeline: Callable[[Any], None]) -> None:
        from torch._inductor.codegen.wrapper import ExternKernelAllocLine
        from torch._inductor.virtualized import V

        graph = V.graph
        wrapper = graph.wrapper_code
        if graph.fx_wrapper:
            writeline(ExternKernelAllocLine(wrapper, node))
            return
        arguments = node.codegen_args()
        count = sum(each.startswith("[") for each in arguments)
        lists, texts = arguments[:count], arguments[count:]
        numbers = (number for each in node.inputs for number in (*each.get_size(), *each.get_stride()))
        static = not any(getattr(number, "free_symbols", None) for number in numbers)
        site = f"{factory}_{node.get_name()}"
        # A subgraph's or a partition's code has no imports of its own.
        while hasattr(wrapper, "parent_wrapper"):
            wrapper = wrapper.parent_wrapper
        wrapper.add_import_once(f"from {module} import {factory}")
        wrapper.add_import_once(f"{site} = {factory}({', '.join([*texts, str(static)])})")
        writeline(f"{node.get_name()} = {site}({', '.join(lists)})")

    registry.CUSTOM_EXTERN_KERNEL_CODEGEN[name] = registry.CustomCodegen(python=write)


def keep_offsets_in_inductor() -> None:
    """Let an operator write into a view such as `buffers[1]`, whose symbolic offset Inductor takes for 0.

    This does nothing until Inductor is imported.
    """

    def offset(*_: Any) -> Any:
        from torch._inductor.virtualized import V

        graph = V.graph
        value = graph.current_node.meta["val"]
        return value.node.expr if isinstance(value, torch.SymInt) else value

    if (lowering := sys.modules.get(_LOWERING)) is not None:
        lowering.lowerings.setdefault(torch.ops.aten.sym_storage_offset.default, offset)


def reset_cudagraphs() -> None:
    """Release the memory of any CUDA graphs that Inductor has recorded, as its own backend does."""
    if (trees := sys.modules.get(_CUDAGRAPH_TREES)) is not None:
        trees.reset_cudagraph_trees()
