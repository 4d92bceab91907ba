"""The channel norms under torch.compile, export and the tracers."""

import copy
import io

import pytest
import torch
from channel_support import call_for, fusions, image
from support import BF16, DEVICE, needs_torchscript, randn

import wavenorm as wn
from wavenorm._channels.family import CHANNELS
from wavenorm._functions import bind
from wavenorm._routing.family import op_fields

FORWARD, BACKWARD = torch.ops.wavenorm.channel_norm.default, torch.ops.wavenorm.channel_norm_backward.default


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.batch = wn.nn.BatchNorm2d(4, momentum=None, activation="relu", device=DEVICE)
        self.group = wn.nn.GroupNorm(2, 4, activation="silu", device=DEVICE)
        self.instance = wn.nn.InstanceNorm2d(4, track_running_stats=True, device=DEVICE)

    def forward(self, input):
        hidden = self.batch(input, post_residual=input)
        return self.instance(input) * self.group(hidden, mod_scale=input[:, :, 0, 0])


def step(call, module, input):
    output = call(input)
    return (
        output,
        torch.autograd.grad(output.sin().mean(), [input, *module.parameters()]),
        module.state_dict(),
    )


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_schemas_stay_as_exported_programs_store_them():
    parameters = "Tensor? weight, Tensor? bias, Tensor? input_bias, Tensor? mod_scale, Tensor? mod_shift"
    options = (
        "bool pooled, int? groups, bool frozen, float eps, str? activation, ScalarType out_dtype, "
        "MemoryFormat memory_format"
    )
    assert str(FORWARD._schema) == (
        f"wavenorm::channel_norm(Tensor input, Tensor? post_residual, {parameters}, Tensor? running_mean, "
        f"Tensor? running_var, {options}) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    assert str(BACKWARD._schema) == (
        "wavenorm::channel_norm_backward(Tensor grad_output, Tensor input, Tensor? post_residual, "
        f"Tensor? output, {parameters}, Tensor mean, Tensor rstd, bool[] needed, ScalarType input_dtype, "
        f"ScalarType? residual_dtype, {options}) -> Tensor[]"
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("batch", {"activation": "relu"}),
        ("batch", {"training": False}),
        ("group", {"activation": "silu"}),
        ("instance", {}),
    ],
)
def test_opcheck(kind, options):
    input = image((2, 4, 3, 2), last=True, dtype=BF16)
    function, arguments = call_for(kind, input, **options, **fusions(kind, input))
    _, inputs, norm = bind(function, (), arguments)
    tensors, options = inputs[: op_fields(CHANNELS.inputs)], norm[: op_fields(CHANNELS.norm)]
    assert set(torch.library.opcheck(FORWARD, (*tensors, *options)).values()) == {"SUCCESS"}

    needed = [tensor is not None and tensor.requires_grad for tensor in tensors]
    results = dict(zip(CHANNELS.outputs, FORWARD(*tensors, *options), strict=True))
    saved, dtypes, _ = CHANNELS.keep(inputs._asdict() | results, norm, needed)
    saved = [tensor if tensor is None else tensor.detach() for tensor in saved]
    arguments = (torch.randn_like(input), *saved, needed, *dtypes, *options)
    assert set(torch.library.opcheck(BACKWARD, arguments).values()) == {"SUCCESS"}


def test_inductor_moves_the_running_statistics_once():
    block, eager = Block(), Block()
    compiled = torch.compile(block, fullgraph=True)
    for _ in range(2):
        input = image((3, 4, 4, 4), last=True)
        torch.testing.assert_close(step(compiled, block, input), step(eager, eager, input))


@pytest.mark.parametrize("training", [True, False])
def test_dynamic_shapes_compile_once(training):
    block, eager = Block().train(training), Block().train(training)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, stance in (((3, 4, 5, 6), "default"), ((2, 4, 7, 3), "fail_on_recompile")):
        input = image(shape)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(step(compiled, block, input), step(eager, eager, input))


@pytest.mark.parametrize("training", [True, False])
def test_export_save_and_load(training):
    block, file = Block().train(training), io.BytesIO()
    shapes = [{0: torch.export.Dim("batch")}]
    torch.export.save(
        torch.export.export(copy.deepcopy(block), (randn(3, 4, 2, 2),), dynamic_shapes=shapes), file
    )
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert [node.target for node in program.graph.nodes].count(FORWARD) == 3
    loaded, input = program.module(), randn(5, 4, 2, 2)
    torch.testing.assert_close((loaded(input), loaded.state_dict()), (block(input), block.state_dict()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda module: torch.jit.trace(module, randn(3, 4, 2, 2)), marks=needs_torchscript),
        torch.fx.symbolic_trace,
    ],
)
def test_older_tracers(trace):
    block, input = Block().eval(), randn(3, 4, 2, 2)
    module = torch.nn.Sequential(block.batch, block.group)
    assert torch.equal(trace(module)(input), module(input))
