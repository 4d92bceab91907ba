"""A compiled graph moves all of its running statistics at once, unless something could tell."""

import copy

import pytest
import torch
from support import DEVICE, leaf, rewritten
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import wavenorm as wn
from wavenorm._rewrite import passes


class Norms(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.a, self.b, self.how = nn.BatchNorm2d(4), nn.BatchNorm2d(4, momentum=0.3), how
        self.register_buffer("phase", torch.tensor(1j))
        self.to(DEVICE)

    def forward(self, x):
        return self.how(self, x)


def both(m, x):
    return m.b(m.a(x).sin())


# Each with the buffers whose updates are gathered.
CASES = {
    "apart": (both, 6),
    "called twice": (lambda m, x: m.b(m.a(m.a(x).sin()).cos()), 3),
    "mean read": (lambda m, x: m.b(m.a(x) + m.a.running_mean[:, None, None]), 5),
    "count read": (lambda m, x: m.b(m.a(x) + m.a.num_batches_tracked), 5),
    "count written": (lambda m, x: m.b(m.a(x).sin()) + m.a.num_batches_tracked.mul_(2), 5),
    "one frozen": (lambda m, x: m.b(m.a.eval()(x).sin()), 3),
    "checkpointed": (lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=False).sin()), 3),
    "another counter": (lambda m, x: (m.phase.add_(1), m.b(m.a(x).sin()))[1], 6),
    "one memory": (both, 4),
}


@pytest.fixture
def gathered(monkeypatch):
    """A list that gets each buffer whose update is left to a graph's end."""

    def gather(graph):
        original(graph)
        for node in graph.find_nodes(op="call_function", target=torch._foreach_copy_):
            buffers.extend(node.args[0])

    buffers, original = [], passes.gather_updates
    monkeypatch.setattr(passes, "gather_updates", gather)
    return buffers


def two_steps(run, model):
    """Take two forward passes before one backward pass, as a GAN's discriminator does."""
    torch.manual_seed(0)
    inputs = leaf(3, 4, 2, 2), leaf(3, 4, 2, 2)
    loss = sum(run(x).sin().sum() for x in inputs)
    return torch.autograd.grad(loss, [*inputs, *model.parameters()]), model.state_dict()


@pytest.mark.parametrize("case", CASES)
def test_buffers_end_as_under_torch_compile(case, gathered):
    how, count = CASES[case]
    model = Norms(how)
    if case == "one memory":
        model.a.running_mean, model.b.running_mean = torch.zeros(2, 4, device=DEVICE)
    twin = copy.deepcopy(model)
    # Eager checkpointing moves the statistics again as it recomputes.
    expected = two_steps(torch.compile(twin) if case == "checkpointed" else twin, twin)
    torch.testing.assert_close(two_steps(rewritten(model)[0], model), expected, rtol=1e-4, atol=1e-4)
    assert len(gathered) == count


def test_inductor_takes_two_launches_for_all_the_updates():
    torch.compiler.reset()
    model = nn.Sequential(*(nn.BatchNorm2d(4) for _ in range(5))).to(DEVICE)
    twin, compiled = (
        copy.deepcopy(model),
        torch.compile(model, backend=wn.backend, options={"fuse": "always"}),
    )
    _, (code,) = run_and_get_code(compiled, x := leaf(3, 4, 2, 2))
    twin(x)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    # On a CPU they are loops in one function.
    assert code.count(".run(") == (2 if x.is_cuda else 0)


@pytest.mark.parametrize("setting", ["fallback_by_default", "disable_cpp_codegen"])
def test_nothing_is_gathered_where_inductor_would_not_fuse_it(setting, gathered):
    with torch._inductor.config.patch({setting: True}):
        rewritten(Norms(both))[0](leaf(3, 4, 2, 2))
    assert gathered == []
