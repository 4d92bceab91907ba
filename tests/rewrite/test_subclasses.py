"""Weights that are tensor subclasses: torchao's, and one whose class nobody has heard of."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from support import BF16, DEVICE, F32, ON_GPU, randn, rewritten
from torch import nn
from torch._inductor.cudagraph_trees import get_manager
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

import wavenorm as wn
from wavenorm._runtime.torch_private import compile_fx

ao = pytest.importorskip("torchao.quantization")
ALWAYS = {"fuse": "always"}
WEIGHTS = {
    "int8": ao.Int8WeightOnlyConfig(),
    "int8 groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
    "fp8": ao.Float8WeightOnlyConfig(),
    "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
}
ACTIVATIONS = {
    "int8": ao.Int8DynamicActivationInt8WeightConfig(),
    "fp8": ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
}


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.down = nn.RMSNorm(64), nn.Linear(128, 64)
        self.gate, self.up = (nn.Linear(64, 128, bias=False) for _ in range(2))

    def forward(self, x):
        hidden = self.norm(x)
        return self.down(F.silu(self.gate(hidden)) * self.up(hidden))


@pytest.fixture(autouse=True)
def _inference_on_any_device(monkeypatch):
    if not ON_GPU:
        # torch multiplies fp8 on a CPU too.
        monkeypatch.setattr(ao.quant_api, "_check_hardware_support", lambda *_: None)
    with torch.no_grad():
        yield


def quantized(config, dtype=F32):
    """Return a quantized model, and the one that it was made from."""
    original = MLP().to(DEVICE, dtype).eval()
    ao.quantize_(model := copy.deepcopy(original), config)
    return model, original


@pytest.mark.parametrize("name", WEIGHTS)
def test_dequantizing_goes_into_each_gemm_with_its_neighbours(name):
    model, _ = quantized(WEIGHTS[name])
    compiled, decisions = rewritten(model, dynamic=name == "int8")
    for shape in [(2, 5, 64), (3, 7, 64)][: 1 + (name == "int8")]:
        torch.testing.assert_close(compiled(x := randn(*shape)), model(x))
    assert [(each.where, each.fused) for each in decisions] == [("gate", True), ("down", True)]
    assert (decisions[0].what.split()[0], decisions[0].what.count("linear")) == ("RMSNorm", 2)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_graph_that_switches_autocast_is_fused_too(enabled):
    def function(x):
        with torch.autocast(x.device.type, BF16, enabled=enabled):
            inside = model(x)
        return inside, model(x)

    (model, _), x = quantized(WEIGHTS["int8"]), randn(2, 5, 64)
    compiled, decisions = rewritten(function)
    (inside, outside), expected = compiled(x), function(x)
    torch.testing.assert_close(inside, expected[0], rtol=0.02, atol=0.02)
    torch.testing.assert_close(outside, expected[1])
    assert [each.fused for each in decisions if "linear" in each.what] == [True] * 4


def test_a_vector_is_taken_as_one_row():
    (model, _), x = quantized(WEIGHTS["int8"]), randn(64)
    compiled, decisions = rewritten(model)
    torch.testing.assert_close(compiled(x), model(x))
    assert [each.fused for each in decisions if "linear" in each.what] == [True] * 3


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_quantized_once_by_the_norm_or_glu_before_them(name, launches, monkeypatch):
    # Here a CPU takes torchao's steps for a GPU.
    monkeypatch.setattr("torchao.kernel.intmm._is_device", lambda *_: False)
    if name == "fp8" and not ON_GPU and torch.__version__ < "2.13":
        pytest.skip("this torch takes no scale for each row of fp8 on a CPU")
    (model, original), x = quantized(ACTIVATIONS[name], BF16), randn(3, 11, 64, dtype=BF16)
    compiled, decisions = rewritten(model, dynamic=True)
    ours, theirs = ((each(x) - original(x)).float().norm() for each in (compiled, model))
    assert ours < 1.1 * theirs
    assert [each.what for each in decisions if each.fused] == ["RMSNorm + quantization", "GLU + quantization"]
    assert ["vendor" in each.reason for each in decisions if not each.fused] == [True] * 3
    assert len(launches) == 2


def test_int8_over_its_full_range_has_torchaos_codes():
    x = randn(50, 64)
    ours, theirs = wn.quantize(x, wn.Quant(torch.int8, qmax=127.5)), ao.Int8Tensor.from_hp(x, ao.PerRow())
    torch.testing.assert_close(ours.scale, theirs.scale)
    # A row's largest magnitude lies on a tie.
    ties = x == -x.abs().amax(-1, keepdim=True)
    assert torch.equal(ours.data[~ties], theirs.qdata[~ties])
    assert (ours.data.min().item(), ours.data.max().item()) == (-128, 127)


def test_a_gpus_int8_path_is_followed_too():
    model, _ = quantized(ACTIVATIONS["int8"], BF16)
    x = torch.empty(64, 4096, 64, dtype=BF16, device="meta")
    found = wn.explain(model.to("meta"), (x,), target="sm_90", options=ALWAYS).decisions
    assert [each.what for each in found if each.fused] == ["RMSNorm + quantization", "GLU + quantization"]


def test_a_format_that_cannot_be_followed_keeps_its_own_op():
    model, _ = quantized(ao.Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4))
    compiled, decisions = rewritten(model.gate)
    torch.testing.assert_close(compiled(x := randn(2, 5, 64)), model.gate(x))
    assert "IntxUnpackedToInt8Tensor keeps its own op" in decisions[0].reason


def test_an_exported_program_is_rewritten_too(launches):
    (model, _), x = quantized(WEIGHTS["int8"]), randn(2, 5, 64)
    program = wn.rewrite(torch.export.export(model, (x,)), options=ALWAYS)
    torch.testing.assert_close(program.module()(x), model(x))
    # Export has traced the subclass already, and its views stand between each GEMM and its neighbours.
    assert [node.target for node in program.graph.nodes].count(torch.ops.wavenorm._gemm.default) == 3
    assert len(launches) == 4


def test_stock_compile_is_rewritten_too(request, launches):
    (model, _), x = quantized(WEIGHTS["int8"]), randn(2, 5, 64)
    request.addfinalizer(wn.disable_inductor)
    wn.enable_inductor(options=ALWAYS)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model)(x), model(x))
    assert len(launches) == 2


def test_compiled_code_takes_the_tensors_inside_a_weight_as_they_are_at_each_call(monkeypatch):
    def recording(graph, inputs, **options):
        classes.update(type(each) for each in inputs if isinstance(each, torch.Tensor))
        return compile_fx(graph, inputs, **options)

    classes, (model, _), (other, _) = set(), quantized(WEIGHTS["int8"]), quantized(WEIGHTS["int8"])
    monkeypatch.setattr(sys.modules[wn.backend.__module__], "compile_fx", recording)
    torch.compiler.reset()
    compiled = torch.compile(lambda module, x: module(x), backend=wn.backend, options=ALWAYS, dynamic=True)
    for each, x in ((model, randn(2, 5, 64)), (other, randn(3, 7, 64))):
        torch.testing.assert_close(compiled(each, x), each(x))
    assert classes <= {torch.Tensor, nn.Parameter}


def test_a_graph_may_also_read_a_tensor_inside_a_weight():
    def function(x):
        return model(x) * model.down.weight.scale.mean()

    (model, _), x = quantized(WEIGHTS["int8"]), randn(2, 5, 64)
    torch.testing.assert_close(torch.compile(function, backend=wn.backend, options=ALWAYS)(x), function(x))


@pytest.mark.skipif(not ON_GPU, reason="needs CUDA graphs")
def test_a_cuda_graph_copies_no_tensor_inside_a_weight():
    (model, _), x = quantized(WEIGHTS["int8"]), randn(2, 5, 64)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=wn.backend, options={**ALWAYS, "mode": "reduce-overhead"})
    for _ in range(3):
        torch.testing.assert_close(compiled(x), model(x))
    (node,) = (each for roots in get_manager(x.device.index).roots.values() for each in roots)
    assert len(node.non_static_input_idx) == 1


class Stored(torch.Tensor):
    """A weight of int8 codes, whose `linear` is any function of the input and those."""

    @staticmethod
    def __new__(cls, codes, function):
        self = cls._make_wrapper_subclass(cls, codes.shape, dtype=F32, device=codes.device)
        self.codes, self.function = codes, function
        return self

    def __repr__(self):
        return "Stored"

    def __tensor_flatten__(self):
        return ["codes"], self.function

    @staticmethod
    def __tensor_unflatten__(inner, function, *_):
        return Stored(inner["codes"], function)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return args[1].function(args[0], args[1].codes, *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        inner = pytree.tree_map_only(cls, lambda each: each.codes, args)
        return Stored(func(*inner, **kwargs or {}), args[0].function)


def in_place(x, codes):
    output = x.flatten(0, -2) @ codes.float().T
    unflattened = output.view(*x.shape[:-1], -1)
    output *= 0.01
    return unflattened


def across_rows(x, codes):
    return (x - x.mean((0, 1), keepdim=True)) @ codes.float().T


def overwrites_its_input(x, codes):
    return x.mul_(2) @ codes.float().T


def without_a_gemm(x, codes):
    return (x[..., None, :] * codes).sum(-1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (in_place, "always"),
        (across_rows, "its mean does not keep the input's rows apart"),
        (overwrites_its_input, "changes a tensor in place"),
        (without_a_gemm, "it calls mul, sum, whose format the kernel cannot read"),
    ],
)
def test_any_subclass_is_judged_by_what_it_computes(function, reason):
    def twice(x, weight):
        first, second = F.linear(y := x.sin(), weight), F.linear(y, weight)
        return first.mul_(3), second

    (compiled, decisions), x, weight = rewritten(twice), randn(2, 3, 32), stored(function)
    torch.testing.assert_close(compiled(x, weight), twice(x, weight), rtol=1e-5, atol=1e-4)
    assert reason in decisions[0].reason


def test_an_input_that_changes_between_two_calls_is_quantized_again():
    model, _ = quantized(ACTIVATIONS["int8"])

    def function(x):
        first = model.gate(y := x.sin())
        return first, model.up(y.add_(1))

    compiled, _ = rewritten(function)
    torch.testing.assert_close(compiled(x := randn(3, 11, 64)), function(x))


def test_floats_that_are_stored_as_int8_bytes_are_not_converted():
    compiled, _ = rewritten(lambda x, stored: F.linear(x, stored.view(F32)))
    x, weight = randn(3, 8), randn(5, 8)
    torch.testing.assert_close(compiled(x, weight.view(torch.int8)), F.linear(x, weight))


@pytest.mark.parametrize(
    ("codes", "what"),
    [
        (lambda y, _, scale: (y / scale).round().clamp(-128, 127), "RMSNorm + quantization"),
        (lambda y, _, scale: (y / scale).round().clamp(-128, 128), "RMSNorm"),
        (lambda y, _, scale: (y / scale).round(), "RMSNorm"),
        (lambda y, other, scale: (other.type_as(y) / scale).round().clamp(-128, 127), "RMSNorm"),
    ],
    ids=["saturates", "wraps", "no clamp", "another tensor"],
)
def test_only_a_saturating_quantizer_of_the_norms_result_is_fused(codes, what):
    def function(x, other):
        scale = (y := F.rms_norm(x, (64,))).abs().amax(-1, keepdim=True) / 127.5
        return codes(y, other, scale).to(torch.int8), scale

    compiled, decisions = rewritten(function)
    compiled(randn(3, 64), randn(3, 64))
    assert [each.what for each in decisions] == [what]


def reads_bits(x, codes):
    return (x.round() @ codes.float().T).view(torch.int32).float()


@torch.library.custom_op("wavenorm_tests::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def calls_for_an_effect(x, codes):
    double_(output := x @ codes.float().T)
    return output


def changes_a_transpose(x, codes):
    (output := x @ codes.float().T).t().mul_(codes[:, 0])
    return output


def stays_in_float32(x, codes):
    with torch.autocast(x.device.type, enabled=False):
        return ((x + 1000) @ codes.float().T - 1000 * codes.float().sum(1)).bfloat16()


def stored(function):
    return Stored(torch.randint(-9, 9, (24, 32), dtype=torch.int8, device=DEVICE), function)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (reads_bits, "its view has another dtype"),
        (calls_for_an_effect, "double_, which does not return one tensor"),
        (changes_a_transpose, "changes a tensor in place"),
        (stays_in_float32, "its mm has another dtype"),
    ],
)
def test_a_step_that_would_mean_something_else_in_the_graph_is_not_followed(function, reason):
    (compiled, decisions), x, weight = (
        rewritten(lambda *args: F.linear(*args)),
        randn(24, 32),
        stored(function),
    )
    with torch.autocast(x.device.type, BF16, enabled=function is stays_in_float32):
        torch.testing.assert_close(compiled(x, weight), F.linear(x, weight))
    assert reason in decisions[0].reason


def test_a_bias_that_started_as_zeros_is_still_added():
    def function(x, weight, like):
        (bias := torch.zeros_like(like))[:5] = 3
        return F.linear(x, weight, bias), F.linear(x, weight, torch.full_like(like, fill_value=2))

    weight = stored(lambda x, codes, bias: x @ codes.float().T + bias)
    (compiled, _), arguments = rewritten(function), (randn(3, 32).round(), weight, randn(24))
    torch.testing.assert_close(compiled(*arguments), function(*arguments))


def test_a_call_that_gives_no_gradient_gives_none_once_it_is_unwrapped():
    model, _ = quantized(ACTIVATIONS["int8"])
    compiled, _ = rewritten(lambda x: model.gate(x) + x[:, :1])
    with torch.enable_grad():
        x = randn(20, 64).requires_grad_()
        found, expected = (torch.autograd.grad(y.sum(), x) for y in (compiled(x), model.gate(x) + x[:, :1]))
    torch.testing.assert_close(found, expected)


def test_an_input_that_changes_through_another_input_is_quantized_again():
    model, _ = quantized(ACTIVATIONS["int8"])

    def function(x, other):
        first = model.gate(x)
        other.mul_(2)
        return first, model.up(x)

    (compiled, _), x = rewritten(function, through="eager"), randn(20, 64)
    compiled(x, x.clone())
    torch.testing.assert_close(compiled(y := x.clone(), y[:]), function(x, x[:]))


def test_a_weight_that_the_graph_overwrites_is_read_before_that():
    model, _ = quantized(WEIGHTS["int8"])

    def function(x, weight):
        output = F.linear(x.cumsum(0), weight)
        weight.copy_(model.up.weight)
        return output.relu()

    (compiled, _), x = rewritten(function), randn(3, 64)
    torch.testing.assert_close(compiled(x, copy.deepcopy(model.gate.weight)), model.gate(x.cumsum(0)).relu())


def test_forward_mode_autograd_keeps_a_subclass_its_own_op():
    def function(x, tangent, weight):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, tangent), weight)).tangent

    weight = stored(lambda x, codes: x @ codes.float().T)
    (compiled, _), x = rewritten(function, through="eager"), randn(3, 32).requires_grad_()
    torch.testing.assert_close(compiled(x, tangent := randn(3, 32), weight), F.linear(tangent, weight))
