"""A transformer block's fusions under torch.compile, export, checkpointing and higher derivatives."""

import io

import pytest
import torch
from support import DEVICE, FUSED, leaf, needs_torchscript, randn
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import wavenorm as wn


class Block(torch.nn.Module):
    def __init__(self, p=0.0):
        super().__init__()
        self.norm = wn.nn.LayerNorm(32, dropout_p=p, device=DEVICE)
        self.heads = wn.nn.RMSNorm(16, device=DEVICE)
        self.scale = torch.nn.Parameter(randn(32))

    def forward(self, x, cos, sin, positions):
        output, total = self.norm(x.sin(), residual=x, input_scale=self.scale, mod_scale=x.cos(), mod_shift=x)
        queries = self.heads(output.unflatten(-1, (2, 16)), rope=wn.Rope(cos, sin, positions=positions))
        pairs = wn.Rope(cos[:, 0], sin[:, 0], interleaved=True, rotary_dim=16, positions=positions)
        keys = wn.apply_rope(total, pairs)
        return wn.glu(wn.glu(queries.flatten(-2), keys, limit=2.0), activation="gelu")


def inputs(batch=2, tokens=5):
    return leaf(batch, tokens, 32), *randn(2, 9, 1, 8), torch.randint(9, (batch, tokens), device=DEVICE)


def step(function, block, arguments):
    torch.manual_seed(7)
    output = function(*arguments)
    return output, *torch.autograd.grad(output.square().sum(), [arguments[0], *block.parameters()])


def assert_same_step(function, block, arguments):
    ways = (step(each, block, arguments) for each in (function, block))
    torch.testing.assert_close(*ways, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_inductor_with_fullgraph():
    block = Block()
    assert_same_step(torch.compile(block, fullgraph=True), block, inputs())


def test_inductor_draws_a_new_mask_for_each_call_and_backward_has_it():
    function = torch.compile(lambda x: wn.add_rms_norm(x, 0 * x, 512, dropout_p=0.5), fullgraph=True)
    x, masks = torch.ones(8, 512, device=DEVICE, requires_grad=True), []
    for seed in (1, None, 1):
        if seed is not None:
            torch.manual_seed(seed)
        output, total = function(x)
        assert torch.equal(torch.autograd.grad((output, total), x, (0 * x, x))[0], total)
        masks.append(total != 0)
    assert torch.equal(masks[0], masks[2])
    assert 0.45 < (masks[0] == masks[1]).float().mean() < 0.55


@pytest.mark.parametrize("disabled", ["0", "1"], ids=["kernels", "reference"])
def test_dynamic_shapes_compile_once(disabled, monkeypatch):
    monkeypatch.setenv("WAVENORM_DISABLE", disabled)
    block = Block(0.25)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(*inputs(3, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(compiled, block, inputs(4, 7))


@pytest.mark.parametrize("strict", [False, True])
def test_export_save_load_and_train(strict):
    block, file, tokens = Block(0.25), io.BytesIO(), {1: torch.export.Dim("tokens")}
    program = torch.export.export(block, inputs(), dynamic_shapes=[tokens, None, None, tokens], strict=strict)
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert [node.target for node in loaded.graph.nodes].count(FUSED) == 5
    for arguments in (inputs(2, 7), inputs(2, 1)):
        torch.testing.assert_close(step(loaded, loaded, arguments)[:2], step(block, block, arguments)[:2])
    x, cos, *others = inputs()
    with pytest.raises(ValueError, match="cos requires a gradient, but did not when this graph was traced"):
        loaded(x, cos.clone().requires_grad_(), *others)


def test_a_rope_is_an_argument_of_an_exported_or_compiled_function():
    class Rotation(torch.nn.Module):
        def forward(self, x, rope):
            return wn.apply_rope(x, rope)

    file, x = io.BytesIO(), randn(5, 16)
    first, second = (wn.Rope(*randn(2, 5, 4), interleaved=True, rotary_dim=8) for _ in range(2))
    torch.export.save(torch.export.export(Rotation(), (x, first)), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for function in (loaded, torch.compile(Rotation(), backend="eager", fullgraph=True)):
        assert torch.equal(function(x, second), wn.apply_rope(x, second))


def test_quantizing_compiles():
    def function(x, cos):
        first = wn.glu_quant(x, quant=wn.MXFP4, limit=3.0)
        second = wn.rms_norm_quant(
            x, 128, quant=wn.MXFP8, dropout_p=0.5, input_scale=cos, rope=wn.Rope(cos, cos)
        )
        return first.dequantize(), second.dequantize()

    x, cos, results = randn(3, 128), randn(128), []
    for each in (function, torch.compile(function, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(0)
        results.append(each(x, cos))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "compiled"])
# Otherwise a compiled region on a GPU draws from a generator of its own, as the next test's does.
@config.patch(fallback_random=True)
def test_checkpointing_repeats_the_mask(way):
    def checkpointed(*arguments):
        return checkpoint(block, *arguments, use_reentrant=way == "reentrant")

    block, (x, *others), grads = Block(0.5), inputs(), []
    compiled = torch.compile(checkpointed, backend="aot_eager", fullgraph=True)
    for function in (block, compiled if way == "compiled" else checkpointed):
        torch.manual_seed(7)
        x.grad = None
        function(x, *others).square().sum().backward()
        grads.append(x.grad)
    torch.testing.assert_close(*grads)


def test_a_compiled_checkpoint_has_one_mask_in_both_passes():
    def dropped(x):
        return wn.add_rms_norm(x, torch.zeros_like(x), 64, dropout_p=0.5)[1]

    x = leaf(8, 64)
    function = torch.compile(lambda x: checkpoint(dropped, x, use_reentrant=False), backend="aot_eager")
    (output := function(x)).sum().backward()
    assert 0 < x.grad.count_nonzero() < x.numel()
    assert torch.equal(output, x * x.grad)


def test_second_derivatives_equal_the_references(monkeypatch):
    block, arguments, found = Block(0.25), inputs(), []
    leaves = [arguments[0], *block.parameters()]
    for disabled in "01":
        monkeypatch.setenv("WAVENORM_DISABLE", disabled)
        torch.manual_seed(7)
        grads = torch.autograd.grad(block(*arguments).sin().sum(), leaves, create_graph=True)
        found.append((*grads, *torch.autograd.grad(sum(each.square().sum() for each in grads), leaves)))
    for ours, theirs in zip(*found, strict=True):
        assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


def test_torch_func_transforms():
    block, (x, *others) = Block(0.25), inputs()
    expected = step(block, block, (x, *others))[1]
    torch.manual_seed(7)
    torch.testing.assert_close(
        torch.func.grad(lambda x: block(x, *others).square().sum())(x), expected, rtol=1e-4, atol=1e-4
    )
    for randomness in ("same", "different"):
        first, second = torch.vmap(lambda x: block(x, *others), randomness=randomness)(torch.stack([x, x]))
        assert torch.equal(first, second) == (randomness == "same")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(
            lambda block: torch.jit.trace(block, inputs(), check_trace=False), marks=needs_torchscript
        ),
        torch.fx.symbolic_trace,
    ],
)
def test_older_tracers(trace):
    block = Block(0.25)
    assert_same_step(trace(block), block, inputs())


@pytest.mark.filterwarnings("ignore")
def test_jagged_tensors_fall_back(monkeypatch):
    monkeypatch.delenv("WAVENORM_STRICT")
    values, scale, rope = randn(7, 32), randn(32), wn.Rope(*randn(2, 16))
    jagged = torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 3, 7], device=DEVICE))
    for function in (
        wn.glu,
        lambda x: wn.glu(x, x),
        lambda x: wn.rms_norm(x, 32, input_scale=scale),
        lambda x: wn.apply_rope(x, rope),
    ):
        torch.testing.assert_close(function(jagged).values(), function(values))
    assert 0 < (wn.rms_norm(jagged, 32, dropout_p=0.5).values() == 0).sum() < values.numel()
