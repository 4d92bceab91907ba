"""Dynamo's captures of one kind of call to a block, and the guards that choose among them."""

import threading
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from wavenorm._patch.blocks.graph import Fused, Rules, fuse
from wavenorm._patch.blocks.rehearsal import rehearse
from wavenorm._rewrite.graph.decision import DeclinedError
from wavenorm._runtime.together import compile_together
from wavenorm._runtime.torch_private import eager_capture, run_without_compiling

# What a call gives if no capture's guards hold. Nothing has run then.
MISS = object()
# In some versions of torch, Dynamo's settings are shared by all threads.
_LOCK = threading.RLock()


class _CapturedError(Exception):
    """Ends the call that made a capture, before any of the block has run. It holds the graph's inputs."""


def _entry(forward: Any, module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return forward(module, *args, **kwargs) if torch.compiler.is_dynamo_compiling() else MISS


class Captures:
    """One of Dynamo's caches. `run(forward, module, args, kwargs)` gives a block's output, or `MISS`."""

    def __init__(self, rules: Rules) -> None:
        # Dynamo keeps its cache on the code object, so this shares none with the user's own compiles.
        self._entry = types.FunctionType(_entry.__code__.replace(), globals())
        self._rules = rules
        self.run: Callable[..., Any] = run_without_compiling(self._entry)
        # The id of the block that each capture was made for, and the graph that ran last.
        self.makers: list[int] = []
        self.latest: Fused | None = None
        # Why no further capture is tried.
        self.refusal: str | None = None

    def capture(self, forward: Any, block: torch.nn.Module, *arguments: Any) -> Any:
        """Capture a call and run it, or raise `DeclinedError` with nothing run."""
        call, capturing = (forward, block, *arguments), {threading.get_ident()}

        def backend(module: GraphModule, _inputs: Sequence[Any]) -> Callable[..., Any]:
            fused = fuse(module, self._rules)

            def run(*inputs: Any) -> Any:
                if threading.get_ident() in capturing:
                    raise _CapturedError(fused, inputs)
                self.latest = fused
                return fused.run(*inputs)

            return run

        # `torch.compiler.reset` calls this, as it empties the cache.
        vars(backend)["reset"] = self.makers.clear
        # The block runs only afterwards, under the user's own settings, where its errors are its own.
        try:
            with _LOCK, eager_capture():
                # Only a call with no op in it returns, or one that Dynamo is told to leave.
                output = torch.compile(self._entry, backend=backend, fullgraph=True, dynamic=True)(*call)
        except _CapturedError as captured:
            _compile_kernels(*captured.args)
            output = MISS
        except Exception as error:
            raise DeclinedError(_reason(error)) from None
        finally:
            capturing.clear()
        self.makers.append(id(block))
        if output is MISS and (output := self.run(*call)) is MISS:
            raise DeclinedError("Dynamo is turned off, or the guards of its capture do not hold")
        return output


def _compile_kernels(fused: Fused, inputs: Sequence[Any]) -> None:
    # The index of the CPU is -1, which leaves the current GPU as it is.
    with (
        _LOCK,
        torch.cuda.device(
            max((each.get_device() for each in inputs if isinstance(each, torch.Tensor)), default=-1)
        ),
    ):
        compile_together(rehearse(fused.load, inputs))


def _reason(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, DeclinedError):
        return str(cause)
    message, *_ = (str(cause).strip() or type(cause).__name__).splitlines()
    frames = getattr(error, "real_stack", None) or ()
    place = "".join(f" at {Path(each.filename).name}:{each.lineno}" for each in frames[-1:])
    return f"Dynamo cannot capture it{place}: {message}"
