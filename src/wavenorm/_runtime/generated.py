"""Turns generated source into a device function."""

import functools
import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl

from wavenorm._kernels import elementwise


@functools.cache
def device_function(source: str) -> Any:
    """Compile the function `formula`, which may call `tl` and the elementwise device functions."""
    # Within a kernel, Triton takes two functions of one name and the same argument types to be one.
    name = f"formula_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    source, path = source.replace("def formula(", f"def {name}(", 1), f"<wavenorm {name}>"
    # Triton reads a function's source back. With no modification time, this entry is never dropped.
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    namespace = {"__name__": __name__, "tl": tl, "activate": elementwise.activate, "tanh": elementwise.tanh}
    exec(compile(source, path, "exec"), namespace)
    return triton.jit(namespace[name])
