"""The torch.compile backend: rewrite Dynamo's graph, then hand it to Inductor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from wavenorm._rewrite.inductor_pass import without_own_pass
from wavenorm._rewrite.passes import read_options, rewrite_module
from wavenorm._rewrite.subclasses.inputs import unwrap_inputs
from wavenorm._runtime.torch_private import compile_fx, reset_cudagraphs


def backend(
    graph: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compile a graph for `torch.compile(model, backend="wavenorm")`.

    Args:
        graph: Dynamo's graph.
        example_inputs: Its inputs.
        mode: One of Inductor's modes.
        options: "fuse" is "auto", which rewrites a norm or a GEMM only where that is faster, or "always".
            "mode" stands for `mode`, which torch.compile does not take beside options. All others
            are Inductor's.
    """
    policy = read_options(mode, options)
    rewrite_module(graph, policy)
    settings = {**without_own_pass(), **policy.settings}
    if (unwrapped := unwrap_inputs(graph)) is None:
        return compile_fx(graph, example_inputs, config_patches=settings)
    graph, arguments = unwrapped
    compiled = compile_fx(graph, arguments(example_inputs), config_patches=settings)
    return lambda *given: compiled(*arguments(given))


# `torch.compiler.reset` calls this.
vars(backend)["reset"] = reset_cudagraphs
