"""`patch(fuse=True)`: blocks that Dynamo captures and that still run eagerly."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, channels_last, leaf, randn
from support.patterns import assert_same_outcome, outcome
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import wavenorm as wn
from wavenorm._patch.blocks import calls, captures
from wavenorm._runtime.launch import Executable

CALLS = ("LayerNorm + residual", "GLU")


@pytest.fixture
def made(monkeypatch):
    """A list that gets an entry for each graph that is captured."""
    graphs, fuse = [], captures.fuse
    monkeypatch.setattr(captures, "fuse", lambda *given: graphs.append(None) or fuse(*given))
    return graphs


class Block(nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.mix, self.norm, self.up, self.p = nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 32), p

    def forward(self, x):
        x = x + F.dropout(self.mix(x), self.p, self.training)
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return x + self.after(F.silu(gate) * up)

    def after(self, x):
        return x


def stack(kind=Block, **options):
    """Return a fused model of five layers, a plain copy, and the report."""
    model = nn.Sequential(*(kind(**options) for _ in range(5))).to(DEVICE)
    return model, copy.deepcopy(model), wn.patch(model, fuse=True)


def assert_alike(model, twin, x):
    results = (outcome(each, {"input": x}, [x, *each.parameters()]) for each in (model, twin))
    assert_same_outcome(
        *([output, torch.cat([each.flatten() for each in grads])] for output, *grads in results)
    )


def test_one_capture_serves_every_layer_and_size(made, launches):
    model, twin, report = stack()
    assert set(report.unfused.values()) == {"it is captured at its first call outside torch.compile"}
    # Sizes that are equal in the first call need not stay so.
    for shape in ((3, 3, 16), (2, 7, 16), (5, 2, 16)):
        launches.clear()
        assert_alike(model, twin, leaf(*shape))
        assert len(launches) == 2 * 5 * len(CALLS)
    assert (report.fused, report.unfused, len(made)) == ({str(each): CALLS for each in range(5)}, {}, 1)
    assert repr(report).splitlines()[1:] == ["5 blocks fused", "  * (5): LayerNorm + residual, GLU"]


def test_a_sum_whose_strides_no_kernel_gives_is_named_as_the_reason():
    class Transposed(Block):
        def forward(self, x):
            return self.up(self.norm(self.mix(x.transpose(0, 1).contiguous()).transpose(0, 1) + x))[..., :16]

    model, twin, report = stack(Transposed)
    for _ in range(2):
        assert_alike(model, twin, leaf(2, 3, 16))
        assert all("put the contiguous term first" in each for each in report.unfused.values())
    assert len(report.unfused) == 5


def test_copies_and_pickles_stay_fused_until_they_are_unpatched(launches):
    model, twin, _ = stack()
    model(x := leaf(2, 3, 16))
    assert (list(model.state_dict()), repr(model)) == (list(twin.state_dict()), repr(twin))
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        launches.clear()
        assert_alike(each, twin, x)
        assert len(launches) == 2 * 5 * len(CALLS)
    assert wn.patch(each).fused == {}
    assert type(each[0]) is Block
    wn.unpatch(model)
    assert [(type(each), vars(each).keys()) for each in model.modules()] == [
        (type(each), vars(each).keys()) for each in twin.modules()
    ]
    assert all(
        type(ours) is type(theirs) for ours, theirs in zip(model.modules(), twin.modules(), strict=True)
    )


def test_a_capture_keeps_no_tensor_or_module_alive():
    model, _, report = stack()
    model(x := leaf(2, 3, 16))
    references = [weakref.ref(each) for each in (x, model[0], model[0].mix.weight)]
    del model, report, x
    gc.collect()
    assert [each() for each in references] == [None] * 3


def test_hooks_run_whenever_they_were_added():
    model, twin, report = stack()
    model(x := leaf(2, 3, 16))
    seen = []
    adders = [
        lambda: model[0].norm.register_forward_hook(lambda *_: seen.append(1)),
        lambda: model[0].mix.register_forward_pre_hook(lambda *_: seen.append(1)),
        lambda: model[0].up.register_full_backward_hook(lambda *_: seen.append(1)),
        lambda: nn.modules.module.register_module_forward_hook(
            lambda module, *_: seen.append(1) if module is model[0].up else None
        ),
    ]
    for count, add in enumerate(adders, 1):
        with add():
            assert_alike(model, twin, x)
        assert (len(seen), report.unfused["0"].endswith("has hooks")) == (count, True)
    with model[0].register_forward_hook(lambda *_: seen.append(1)):
        model(x)
    assert (len(seen), list(report.fused)) == (5, [*"01234"])


def test_a_change_to_a_block_is_seen():
    model, twin, report = stack()
    model(x := leaf(2, 3, 16))
    for each in (model, twin):
        each[0].norm.eps = 0.5
        each[1].mix.forward = torch.sin
        each[1].mix.requires_grad_(False)
    assert_alike(model, twin, x)
    assert (list(report.fused), report.unfused) == ([*"0234"], {"1": "its mix has a forward of its own"})


def test_a_replaced_forward_of_a_childs_class_is_seen(monkeypatch):
    class Mix(nn.Linear):
        pass

    model, twin, report = stack()
    model[0].mix.__class__ = twin[0].mix.__class__ = Mix
    model(x := leaf(2, 3, 16))
    monkeypatch.setattr(Mix, "forward", lambda self, x: F.linear(x.sin(), self.weight, self.bias))
    assert_alike(model, twin, x)
    assert len(report.fused) == 5


class Masked(Block):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None or not mask.any() else x * mask)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_torchs_masks_whichever_passes_are_fused(reentrant):
    def gradient(block):
        def call(*args):
            return checkpoint(block, *args, use_reentrant=reentrant)

        torch.manual_seed(1)
        x.grad = None
        # The first is fused, the second never is, and the third has a hook that is gone by backward.
        total = call(x) + call(x, mask)
        with block.mix.register_forward_hook(lambda *_: None):
            total = total + call(x, None)
        total.square().sum().backward()
        return x.grad

    (model, twin, report), x, mask = stack(Masked, p=0.5), leaf(2, 3, 16), randn(16)
    torch.testing.assert_close(gradient(model[0]), gradient(twin[0]), rtol=1e-4, atol=1e-4)
    checkpoint(model[0], x, use_reentrant=reentrant)
    assert report.fused["0"] == CALLS
    model[0](x)
    assert report.fused["0"][0] == "LayerNorm + dropout + residual"


class Keeps(Block):
    def forward(self, x):
        self.kept = x + self.mix(x)
        return self.kept + F.silu(self.mix(self.norm(self.kept))) * x


def test_a_sum_that_is_kept_gets_its_whole_gradient():
    (model, twin, report), x = stack(Keeps), leaf(2, 3, 16)
    ours, theirs = (torch.autograd.grad(each(x).sum(), each.kept)[0] for each in (model[0], twin[0]))
    torch.testing.assert_close(ours, theirs)
    assert report.fused["0"] == ("LayerNorm", "GLU")


class Clears(Block):
    def forward(self, x, other):
        total = x + self.mix.bias
        other.zero_()
        return F.silu(self.mix(self.norm(total))) * total.sin()


@torch.no_grad()
def test_arguments_may_overlap_in_a_later_call():
    (model, twin, report), x = stack(Clears), randn(2, 3, 16)
    model[0](x, randn(3, 16))
    torch.testing.assert_close(*(each[0](y := x.clone(), y[0]) for each in (model, twin)))
    assert "0" in report.fused


class Checks(Block):
    def forward(self, x, check):
        return super().forward(x.nan_to_num() if check and x.isnan().any() else x)


def test_a_refusal_ends_with_its_cause():
    (model, _, report), x = stack(Checks), leaf(2, 3, 16)
    for stance in ("force_eager", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            model[0](x, False)
        assert "set_stance" in report.unfused["0"]
    model[0](x, True)
    assert "Dynamo cannot capture it" in report.unfused["0"]
    model[0](x, False)
    assert report.fused["0"] == CALLS


class EndsInFloat32(Block):
    def after(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return x.float().sin().exp()


def test_autocast_keeps_its_dtypes_and_its_state():
    model, twin, report = stack(EndsInFloat32)
    with torch.autocast(DEVICE.type, BF16):
        output, expected = checkpoint(model[0], x := leaf(2, 3, 16), use_reentrant=False), twin[0](x)
    output.sum().backward()
    torch.testing.assert_close(output, expected, rtol=0.02, atol=0.02)
    assert report.fused["0"] == CALLS
    # Autocast keeps stale casts of the weights unless its count of open regions returns to zero.
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


class ProjectsTwice(Block):
    def after(self, x):
        first = self.mix(x := x.float())
        return first * self.mix(x)


class ProjectsAgain(Block):
    def after(self, x):
        first = self.mix(x := x.float())
        x.mul_(2)
        return first * self.mix(x)


@pytest.mark.parametrize(("kind", "shared"), [(ProjectsTwice, True), (ProjectsAgain, False)])
def test_gemms_share_autocasts_cast_of_an_input_unless_that_changes(kind, shared):
    def saved(block):
        tensors = []
        with torch.autocast(DEVICE.type, BF16), saved_tensors_hooks(tensors.append, lambda _: None):
            return block(x), {each.data_ptr() for each in tensors if each.shape == (6, 16)}

    (model, twin, report), x = stack(kind), leaf(2, 3, 16)
    (output, ours), (expected, theirs) = saved(model[0]), saved(twin[0])
    torch.testing.assert_close(output, expected, rtol=0.02, atol=0.02)
    assert (report.fused["0"], len(theirs) - len(ours)) == (CALLS, int(shared))


def count_steps(output):
    """Return how many steps backward has."""
    found, waiting = set(), [output.grad_fn]
    while waiting:
        if (step := waiting.pop()) is not None and step not in found:
            found.add(step)
            waiting += [each for each, _ in step.next_functions]
    return len(found)


def _writes_to_a_constant(mix, x):
    with torch.no_grad():
        constant = F.gelu(mix(x))
    return constant.mul_(x)


def _gains_axes_later(mix, x):
    vector, weight = x.sum((0, 1)), mix.weight.detach()
    output = F.linear(vector, weight) + F.linear(vector, weight)
    return x + output + vector.unsqueeze_(0).unsqueeze_(0).detach()


STEPS_ON_ROWS = {
    "a write to a result that has no gradient": _writes_to_a_constant,
    "an input that gains axes later": _gains_axes_later,
    "two layers": lambda mix, x: mix(x) + mix(x),
    "heads": lambda mix, x: mix(x).view(*x.shape[:2], 2, 8).softmax(-1).flatten(2),
    "an MLP": lambda mix, x: mix(F.gelu(mix(x))),
    "a transposed input": lambda mix, x: (mix(y := x.transpose(0, 1)) * mix(y)).transpose(0, 1),
    "a view of the same dtype": lambda mix, x: mix(x).view(torch.float32).cumsum(1) + mix(x),
    "a write to a result": lambda mix, x: mix(x).mul_(2).cumsum(1) + mix(x).relu_(),
    "a write to a copied input": lambda mix, x: (
        (lambda y: F.linear(y, mix.weight.detach()) + mix(y.mul_(2)))(x.transpose(0, 1).clone())
    ).transpose(0, 1),
    "a result of which some want the axes": lambda mix, x: mix(F.gelu(y := mix(x))) + y.flip(0) + mix(x),
}


@pytest.mark.parametrize("name", STEPS_ON_ROWS)
def test_rows_stay_one_matrix_where_that_changes_nothing(name, monkeypatch):
    class Steps(Block):
        def after(self, x):
            return STEPS_ON_ROWS[name](self.mix, x)

    model, twin, report = stack(Steps)
    for shape in ((2, 3, 16), (4, 1, 16)):
        assert_alike(model, twin, x := leaf(*shape))
    assert report.fused["0"] == CALLS
    if name in ("two layers", "heads", "an MLP"):
        steps = count_steps(model(x))
        monkeypatch.setattr("wavenorm._patch.blocks.graph.keep_matrices", lambda _: None)
        assert steps < count_steps(stack(Steps)[0](x))


def test_a_layers_result_that_leaves_the_block_is_no_view():
    class Ends(Block):
        def forward(self, x):
            return F.linear(F.gelu(self.mix(self.norm(x + self.mix(x)))), self.mix.weight)

    model, _, report = stack(Ends)
    assert (model(leaf(2, 3, 16))._base, len(report.fused)) == (None, 5)


class SwiGLU(Block):
    def forward(self, x):
        hidden = self.norm(x)
        return self.after(F.silu(self.mix(hidden)) * self.mix(hidden.sin())) + x

    def after(self, x):
        return self.mix(x)


class SharedSwiGLU(SwiGLU):
    def after(self, x):
        return x


@pytest.mark.parametrize(("kind", "in_place"), [(SwiGLU, True), (SharedSwiGLU, False)])
def test_a_glu_overwrites_only_a_gradient_that_is_its_own(kind, in_place, monkeypatch):
    def recording(self, tensors):
        if "grad_gate" in run(self, tensors):
            found.add(tensors["grad_input"] is tensors["grad_output"])
        return tensors

    found, run, (model, twin, _) = set(), Executable.run, stack(kind)
    monkeypatch.setattr(Executable, "run", recording)
    x, grad = leaf(2, 3, 16), randn(2, 3, 16)
    output, (expected,) = model(x), torch.autograd.grad(twin(x), x, grad)
    for create_graph in (False, False, True):
        (actual,) = torch.autograd.grad(output, x, grad, retain_graph=True, create_graph=create_graph)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert found == {in_place}


def test_a_block_with_nothing_to_gain_is_looked_at_again_if_a_class_changes(monkeypatch):
    class Step(nn.Module):
        def forward(self, x):
            return x.cumsum(-1)

    report = wn.patch(model := nn.Sequential(nn.LayerNorm(16), Step()).to(DEVICE), fuse=True)
    model(x := randn(3, 16)), model(x)
    assert "no neighbour" in report.unfused[""]
    monkeypatch.setattr(Step, "forward", lambda _, x: x.relu())
    model(x)
    assert report.fused == {"": ("LayerNorm + relu",)}


class Branches(Block):
    def after(self, x):
        return x if x.sum() > 0 else -x


class Custom(Block):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    def after(self, x):
        return self.Twice.apply(x)


class ChoosesAttention(Block):
    def after(self, x):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(x, x, x)


class DrawsFromNumpy(Block):
    def after(self, x):
        return x + 0 * torch.from_numpy(np.random.rand(16)).to(x)


class Alone(Block):
    def forward(self, x):
        return self.mix(self.norm(x)) + self.up.weight.sum() + self.up.bias.sum()


class Explicit(Block):
    def after(self, x):
        return wn.rms_norm(x, 16)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (Branches, "Dynamo cannot capture it at test_fused_blocks.py:"),
        (Custom, "it holds an autograd.Function"),
        (ChoosesAttention, "would leave in force"),
        (DrawsFromNumpy, "Dynamo cannot capture it"),
        (Alone, "no neighbour"),
        (Explicit, "it calls wavenorm itself"),
    ],
)
def test_a_block_that_cannot_gain_keeps_its_patched_norms(kind, reason, made, launches):
    model, twin, report = stack(kind)
    for _ in range(2):
        assert_alike(model, twin, leaf(2, 3, 16))
    assert (len(report.unfused), report.fused) == (5, {})
    assert all(reason in each for each in report.unfused.values())
    assert len(made) <= 1
    assert len(launches) >= 2 * 2 * 5


class Counts(Block):
    count = 0.0

    def after(self, x):
        self.count += 0.25
        return x * self.count


def test_a_block_that_always_changes_is_given_up(made, monkeypatch):
    monkeypatch.setattr(calls, "_MOST_CAPTURES", 2)
    model, twin, report = stack(Counts)
    for _ in range(4):
        assert_alike(model, twin, leaf(2, 3, 16))
    assert (len(made), model[0].count) == (2, 1.0)
    assert report.unfused["4"] == "something that it reads has changed 2 times"


def test_layers_that_differ_get_captures_of_their_own(made, monkeypatch):
    monkeypatch.setattr(calls, "_MOST_CAPTURES", 2)
    model, twin, report = stack()
    for each in (model, twin):
        each[2].norm.eps, each[3].norm.eps = 0.1, 0.2
    for _ in range(2):
        assert_alike(model, twin, leaf(2, 3, 16))
    assert (len(made), len(report.fused)) == (3, 5)
    assert "captures of its own" in repr(report)


def test_a_bad_call_raises_its_own_error_and_spoils_no_other():
    model, _, report = stack()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(randn(2, 3, 15))
    with FlopCounterMode(display=False):
        model(randn(2, 3, 16))
    assert "mode is watching" in report.unfused["0"]
    for _ in range(2):
        model(randn(2, 3, 16))
        assert len(report.fused) == 5
        torch.compiler.reset()
    with pytest.raises(TypeError, match="fuse must be a bool"):
        wn.patch(model, fuse="always")


class Inherits(Block):
    class Norm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x)

    def __init__(self):
        super().__init__()
        self.norm = self.Norm(16)

    def forward(self, x):
        return super().forward(x)


def test_the_users_own_compiles_and_settings_are_left_alone():
    model, twin, report = stack(Inherits)
    with torch._dynamo.config.patch(recompile_limit=0, suppress_errors=True):
        before = torch._dynamo.config.get_config_copy()
        assert_alike(model, twin, x := leaf(2, 3, 16))
        assert (torch._dynamo.config.get_config_copy(), report.unfused) == (before, {})
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert torch.equal(compiled(x), twin(x))
    assert len(graphs) == 1


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Sequential(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.SiLU()),
            nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)),
        )

    def forward(self, x):
        return F.relu(self.layers(x) + x)


def test_an_image_stays_channels_last_and_updates_its_statistics():
    model = nn.Sequential(Bottleneck(), Bottleneck()).to(DEVICE)
    twin, report, x = copy.deepcopy(model), wn.patch(model, fuse=True), channels_last(leaf(3, 8, 4, 4))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual, expected = (outcome(each, {"input": x}, [x, *each.parameters()]) for each in (model, twin))
    assert actual[0].stride() == x.stride()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert report.fused == dict.fromkeys(
        "01", ("GroupNorm + input_bias + silu", "BatchNorm + post_residual + relu")
    )


@pytest.mark.gpu
def test_a_small_call_on_a_gpu_is_not_captured(monkeypatch):
    monkeypatch.setattr("wavenorm._patch.host_policy._MIN_BLOCK_VALUES", 100)
    model, _, report = stack()
    model(randn(2, 3, 16))
    assert "so small" in report.unfused["0"]
    model(randn(2, 4, 16))
    assert report.unfused == {}
