"""BatchNorm over the ranks of a process group, with one collective in each pass."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._compile import _disable_dynamo

from wavenorm._activations import Activation
from wavenorm._channels import checks, local_steps, reference
from wavenorm._channels.family import CHANNELS
from wavenorm._channels.norm import RUNNING, ChannelNorm, Inputs, Request
from wavenorm._routing.call import call, checked
from wavenorm._routing.family import present


def sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    post_residual: Tensor | None = None,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
    process_group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Apply `batch_norm` with the statistics of every rank's batch together.

    Ranks may hold batches of any sizes, empty ones too. As in torch, the weight's and the bias's gradients
    are this rank's share, and None for `process_group` means all ranks.
    """
    checks.check_constant(running_mean, running_var)
    inputs = (input, post_residual, weight, bias, None, None, None, running_mean, running_var, None)
    options = ("batch", None, training, momentum, eps, activation, out_dtype, memory_format)
    return call_synced(inputs, options, process_group)


def call_synced(inputs: tuple[Any, ...], options: tuple[Any, ...], group: Any) -> Tensor:
    """Make a call of the family. It exchanges statistics if it measures any, and there is another rank."""
    named, joined = checks.Options(*options), dist.is_available() and dist.is_initialized()
    if named.training and joined and dist.get_world_size(group) > 1:
        return across_ranks(Inputs(*inputs), named, group)
    return call(CHANNELS, inputs, options)


@_disable_dynamo
def across_ranks(inputs: Inputs[Any], options: checks.Options, group: Any) -> Tensor:
    """Check a training call, and make it with the collectives."""
    norm = checked(CHANNELS, inputs, options._replace(shared=True))
    return _Synced.apply(inputs.input, inputs.post_residual, inputs.weight, inputs.bias, inputs, norm, group)


class _Synced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        inputs, norm, group = arguments[4:]
        count, mean, squares = _merged(inputs.input, norm, group)
        whole = inputs._replace(running_mean=mean, running_var=squares / count.clamp(min=1), batches=None)
        found = local_steps.apply(whole, norm)
        if norm.momentum is not None:
            # If every rank is empty, the running statistics move towards themselves.
            measured = zip((mean, squares / (count - 1).clamp(min=1)), RUNNING, strict=True)
            reference.move(
                inputs, norm, [new.where(count > 0, getattr(inputs, name)) for new, name in measured]
            )
        saved, ctx.details, _ = CHANNELS.keep({**inputs._asdict(), **found}, norm, ())
        ctx.save_for_backward(*saved, count)
        ctx.norm, ctx.group = norm, group
        return found["output"]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *kept, count = ctx.saved_tensors
        saved = present(CHANNELS.backward_inputs, (grad, *kept))
        # The ranks exchange the parameters' gradients before those are rounded, whether or not there are any.
        for name, absent in (("weight", 1), ("bias", 0)):
            default = count.new_full((grad.shape[1],), absent)
            saved[name] = saved[name].to(count.dtype) if name in saved else default

        def request(*names: str) -> Request:
            return Request(tuple(name in names for name in Inputs._fields[:-1]), *ctx.details)

        names = Inputs._fields[:4]
        needed = [name for name, flag in zip(names, ctx.needs_input_grad, strict=False) if flag]
        found = dict(local_steps.sums(saved, ctx.norm, request("weight", "bias", *{*needed} - {"input"})))
        if "input" in needed:
            totals = torch.stack([found["bias"], found["weight"]])
            dist.all_reduce(totals, group=ctx.group)
            drift, stretch = totals * (saved["weight"] / count.clamp(min=1))
            found["input"] = local_steps.input_gradient(saved, ctx.norm, request("input"), drift, stretch)
        return *(found[name] if name in needed else None for name in names), None, None, None


def _merged(input: Tensor, norm: ChannelNorm, group: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Return the whole batch's count, means and centred squares. The host never reads the count."""
    mean, squares = local_steps.moments(input, norm)
    channels = input.shape[1]
    ours = torch.cat([mean.new_full((1,), input.numel() // max(channels, 1)), mean, squares])
    everyones = ours.new_empty(dist.get_world_size(group), len(ours))
    dist.all_gather(list(everyones), ours, group=group)
    counts, means, parts = everyones.split([1, channels, channels], 1)
    count = counts.sum()
    mean = (means * (counts / count.clamp(min=1))).sum(0)
    return count, mean, (parts + counts * (means - mean).square()).sum(0)
