"""Row norms of DTensors: each rank runs the kernels on the whole rows that it holds."""

from collections.abc import Callable
from typing import Any

import torch

from wavenorm._errors import ArgumentError
from wavenorm._layout import dense, memory_order, spec_of
from wavenorm._routing.family import present
from wavenorm._rows.norm import MODULATION, PARAMETERS, Inputs, RowNorm


def by_shard(call: Callable[[tuple[Any, ...]], Any], inputs: Inputs[Any], norm: RowNorm) -> Any:
    """Make a call on the local tensors, and return its results as DTensors that are placed like the input."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    input, tensors = inputs.input, present(inputs._fields, inputs)
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            raise ArgumentError(f"every tensor must be a DTensor if one is, but {name} is not")
        if tensor.device_mesh != input.device_mesh:
            raise ArgumentError(f"{name} must be on input's device mesh, but is on {tensor.device_mesh}")
    # A normalized axis is gathered, and partial values are summed. Any other axis stays as it is sharded.
    whole_rows = [
        each if type(each) is Shard and not norm.start <= each.dim < norm.stop else Replicate()
        for each in input.placements
    ]

    def local(name: str, tensor: Any) -> torch.Tensor:
        first = norm.stop - tensor.dim() if name in PARAMETERS and name not in MODULATION else 0
        placements, gradients = [], []
        for each in whole_rows:
            axis = each.dim - first if isinstance(each, Shard) else -1
            follows = 0 <= axis < tensor.dim() and tensor.shape[axis] == input.shape[axis + first]
            placements.append(Shard(axis) if follows else Replicate())
            # Where the rows are shared out and a parameter is not, each rank has a part of its gradient.
            gradients.append(Partial() if isinstance(each, Shard) and not follows else placements[-1])
        # Redistributing would sum that gradient, even between equal placements.
        moved = (
            tensor if list(tensor.placements) == placements else tensor.redistribute(placements=placements)
        )
        return moved.to_local(grad_placements=gradients)

    def distributed(result: torch.Tensor) -> Any:
        order = memory_order(spec_of(result), torch.preserve_format)
        strides = dense(input.shape, result.dtype, result.device, order).strides
        whole = DTensor.from_local(result, input.device_mesh, whole_rows, shape=input.shape, stride=strides)
        placed = [each if type(each) is Shard else Replicate() for each in input.placements]
        return whole if placed == whole_rows else whole.redistribute(placements=placed)

    results = call(tuple(local(name, tensors[name]) if name in tensors else None for name in inputs._fields))
    return tuple(map(distributed, results)) if isinstance(results, tuple) else distributed(results)
