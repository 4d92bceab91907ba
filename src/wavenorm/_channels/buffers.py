"""The shape, strides and dtype of everything that a channel norm allocates for its caller."""

from collections.abc import Mapping

import torch

from wavenorm._channels.norm import PARAMETERS, ChannelNorm, Request
from wavenorm._layout import Spec, dense, dense_like


def statistic(norm: ChannelNorm, input: Spec) -> Spec:
    """Describe a tensor with one value for each set."""
    return dense(norm.statistics_shape(input.shape), torch.float32, input.device)


def forward_outputs(norm: ChannelNorm, inputs: Mapping[str, Spec], statistics: bool) -> dict[str, Spec]:
    """Describe the output, and the statistics if they are wanted.

    The op leaves the running statistics to its caller, which needs the variance for them.
    """
    input = inputs["input"]
    names = ["mean", "rstd"] if statistics else []
    if statistics and "running_var" in inputs and not norm.frozen and norm.momentum is None:
        names.append("variance")
    return {
        "output": dense_like(input, norm.out_dtype, norm.memory_format),
        **dict.fromkeys(names, statistic(norm, input)),
    }


def backward_outputs(norm: ChannelNorm, inputs: Mapping[str, Spec], request: Request) -> dict[str, Spec]:
    """Describe the gradients. Those of the activations are laid out like the input."""
    input = inputs["input"]
    outputs = {}
    for name, gradient in request.gradients().items():
        if name in PARAMETERS:
            outputs[gradient] = dense(inputs[name].shape, inputs[name].dtype, input.device)
        elif gradient != "grad_output":
            dtype = request.residual_dtype if name == "post_residual" else None
            outputs[gradient] = dense_like(input, dtype or request.input_dtype, torch.preserve_format)
    return outputs
