"""Autotuning a fused GEMM against BLAS."""

import collections
import hashlib
import json
import math

import pytest
import torch
import torch.nn.functional as F
import triton
from support import BF16, DEVICE, ON_GPU, randn
from support.gemms import assert_as_accurate, in_float64, quantized

import wavenorm as wn
from wavenorm._core.layout import metas_of
from wavenorm._gemm import autotune
from wavenorm._gemm.blas_epilogue import BLAS_EPILOGUE
from wavenorm._gemm.linear import Linear, as_gemm
from wavenorm._gemm.problem import to_text
from wavenorm._gemm.tiles import Tiling
from wavenorm._rewrite.norms.profit import BackendPolicy
from wavenorm._rewrite.passes import rewrite_module
from wavenorm._runtime import timing


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WAVENORM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def clock(monkeypatch):
    """BLAS takes 100 µs and a copy 20. A tiling takes what `fused` says, and is then listed in `timed`."""

    class Clock:
        fused, timed = staticmethod(lambda tiling: 50.0), []

    def device_us(calls):
        if not hasattr(calls[0], "args"):
            return 100.0
        tiling = next((each for each in calls[0].args if isinstance(each, Tiling)), BLAS_EPILOGUE)
        Clock.timed.append(tiling)
        return Clock.fused(tiling)

    monkeypatch.setattr(timing, "sets", lambda nbytes: 1)
    monkeypatch.setattr(timing, "device_us", device_us)
    monkeypatch.setattr(timing, "copy_us", lambda nbytes, device: 20.0)
    monkeypatch.setattr(BackendPolicy, "check_device", lambda self, device: None)
    return Clock


def scaled(x, weight, scale):
    return F.linear(x, weight.to(x.dtype)) * scale


def tensors(m=4, k=256, n=64):
    return randn(m, k, dtype=BF16), quantized(n, k), randn(n, dtype=BF16)


def decide(function=scaled):
    (decision,) = wn.explain(function, tensors()).decisions
    return decision


def compiled_with_graphs(function):
    graphs = []

    def backend(graph, inputs):
        rewrite_module(graph, BackendPolicy(always=False))
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    return torch.compile(function, backend=backend), graphs


def test_the_fastest_tiling_goes_into_the_graph_and_no_random_number_is_drawn(clock):
    clock.fused = lambda tiling: 90.0 - tiling.stages
    compiled, graphs = compiled_with_graphs(scaled)
    given, state = tensors(), torch.get_rng_state()
    assert_as_accurate(compiled(*given), scaled(*given), scaled(*(each.double() for each in given)))
    (call,) = graphs[0].graph.find_nodes(op="call_function", target=torch.ops.wavenorm._gemm.default)
    arguments = dict(zip((each.name for each in call.target._schema.arguments), call.args, strict=True))
    assert tuple(arguments["tiling"]) == max(clock.timed, key=lambda each: each.stages)
    assert len(clock.timed) > 1
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("took", "fused"), [(135.0, True), (137.0, False)])
def test_a_fusion_must_win_by_a_margin_and_is_autotuned_only_once(took, fused, clock):
    clock.fused = lambda tiling: took
    first, count = decide(), len(clock.timed)
    assert (first.fused, first.reason) == (
        fused,
        f"it took {took:.0f} µs, and BLAS and separate kernels 140 µs",
    )
    assert count > 0
    assert (decide(), len(clock.timed)) == (first, count)


@pytest.mark.parametrize(
    ("function", "tried"),
    [
        (lambda x, w, b: F.linear(x, w, b).relu(), True),
        (lambda x, w, b: (b + x.view(2, 2, -1) @ w.T).relu(), True),
        (lambda x, w, b: F.gelu(F.linear(x, w, b), approximate="tanh"), ON_GPU),
        (lambda x, w, b: F.gelu(F.linear(x, w, b)), False),
        (lambda x, w, b: (F.linear(x, w) * b).relu(), False),
        (lambda x, w, b: (F.linear(x, w) + b[:4, None]).relu(), False),
        (lambda x, w, b: F.linear(x, w).relu() + b, False),
    ],
)
def test_blas_takes_a_bias_and_an_activation_itself_where_that_is_fastest(function, tried, clock, launches):
    clock.fused = lambda tiling: 30.0 if tiling == BLAS_EPILOGUE else 50.0
    given = randn(4, 256, dtype=BF16), randn(64, 256, dtype=BF16), randn(64, dtype=BF16)
    # The second time, the outcome comes from the store.
    for _ in range(2):
        compiled, _ = compiled_with_graphs(function)
        compiled(*given)
    launches.clear()
    assert_as_accurate(compiled(*given), function(*given), function(*(each.double() for each in given)))
    assert (clock.timed.count(BLAS_EPILOGUE), len(launches)) == (tried, not tried)


def activated(x, weight, _scale):
    return F.linear(x, weight).relu()


@pytest.mark.parametrize(
    ("function", "options", "took", "separate", "fused"),
    [
        (activated, {}, 10.0, 17.0, False),
        (activated, {}, 10.0, 21.0, True),
        (activated, {}, 80.0, 87.0, True),
        (activated, {"mode": "reduce-overhead"}, 10.0, 17.0, True),
        (activated, {"triton.cudagraphs": True}, 10.0, 17.0, True),
        (activated, {"mode": "max-autotune-no-cudagraphs"}, 10.0, 17.0, False),
        (scaled, {}, 10.0, 17.0, True),
    ],
)
def test_a_short_kernel_must_pay_for_any_host_time_that_it_adds(
    function, options, took, separate, fused, clock, monkeypatch
):
    monkeypatch.setattr(
        autotune, "outcome", lambda *_: autotune.Outcome(Tiling(16, 32, 64, 2, 3), took, separate)
    )
    x, weight, scale = tensors()
    given = x, weight if function is scaled else weight.to(BF16), scale
    (decision,) = wn.explain(function, given, options=options).decisions
    assert decision.fused == fused


@pytest.mark.parametrize(
    ("function", "batch"),
    [
        (scaled, (2, 4)),
        (lambda x, weight, scale: (x @ weight.T.bfloat16()).mul_(scale), (8,)),
        (lambda x, weight, scale: torch.tensordot(x, weight.bfloat16().detach(), ([2], [1])) * scale, (2, 4)),
    ],
)
def test_a_gemm_that_loses_goes_to_blas_and_not_to_torchs_int8_kernel(function, batch, clock):
    def run(backend):
        torch.compiler.reset()
        compiled = torch.compile(function, backend=backend)
        compiled(*given)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            output = compiled(*given)
        return output, {event.name for event in profile.events()}

    clock.fused = lambda tiling: 500.0
    # With fewer rows, Inductor may time a padded GEMM and take that.
    x, weight, scale = tensors(m=8)
    given = x.view(*batch, -1), weight, scale
    assert "aten::_weight_int8pack_mm" in run("inductor")[1]
    output, ops = run("wavenorm")
    assert "aten::mm" in ops
    assert_as_accurate(output, function(*given), scaled(*in_float64(given)))


def test_an_epilogue_that_inductor_would_fuse_anyway_earns_nothing(clock):
    assert decide(lambda *given: scaled(*given).sum()).reason.endswith("separate kernels 120 µs")
    assert "Inductor fuses" in decide(lambda x, *_: (x @ x.T.clone()).relu().sum()).reason


def test_an_outer_product_is_not_autotuned(clock):
    (decision,) = wn.explain(scaled, tensors(k=1, n=256)).decisions
    assert (decision.fused, clock.timed) == (False, [])
    assert "K = 1" in decision.reason


def test_a_wrong_result_loses(clock, monkeypatch):
    right = autotune.fused_gemm
    monkeypatch.setattr(autotune, "fused_gemm", lambda *given: right(*given).roll(1, -1))
    assert (decide().reason, clock.timed) == ("no tiling compiled and gave BLAS's result", [])


def test_autotuning_that_cannot_run_leaves_the_gemm_and_stores_nothing(clock, folder):
    def fail(tiling):
        raise torch.OutOfMemoryError("no room")

    clock.fused = fail
    assert (decide().reason, folder.exists()) == ("autotuning it failed: no room", False)


def test_an_entry_that_makes_no_sense_is_autotuned_again(clock, folder):
    first = decide()
    (path,) = folder.glob("*.json")
    document = json.loads(path.read_text())
    for entry in ([[3, 3, 3, 3, 3, 3], 1.0, 2.0], "nonsense"):
        path.write_text(json.dumps({**document, "entries": dict.fromkeys(document["entries"], entry)}))
        assert decide() == first


def test_a_dynamic_m_is_decided_once_for_each_bucket(clock):
    compiled, graphs = compiled_with_graphs(scaled)
    _, weight, scale = tensors()
    for rows in (2, 9, 16, 17, 40, 3):
        torch._dynamo.maybe_mark_dynamic(x := randn(rows, 256, dtype=BF16), 0)
        exact = scaled(x.double(), weight, scale.double())
        assert_as_accurate(compiled(x, weight, scale), scaled(x, weight, scale), exact)
    assert len(graphs) == 2


def test_an_outcome_is_stored_as_version_1_of_the_tuning_file_has_it(clock, folder, monkeypatch):
    monkeypatch.setattr(autotune, "_TIME_LIMIT", math.inf)
    x, weight, _ = tensors()
    metas = metas_of({"input": x, "weight": weight})
    gemm, shape = as_gemm(Linear(BF16, False, None, BF16), metas, x.shape[1], {}), (len(x), len(weight))
    found = autotune.outcome(gemm, shape, list(metas.values()), False)

    released = collections.namedtuple("Tiling", "rows columns depth warps stages splits")
    layouts = [(each.shape, each.strides, each.dtype) for each in metas.values()]
    versions = wn.__version__, torch.__version__, triton.__version__
    described = to_text(gemm), shape, layouts, False, [released(*each) for each in clock.timed], versions
    key = f"gemm:{hashlib.sha256(repr(described).encode()).hexdigest()[:32]}"
    (path,) = folder.glob("*.json")
    assert json.loads(path.read_text())["entries"] == {key: [list(found.tiling), 50.0, 120.0]}


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
def test_on_a_gpu_int8_weights_win_and_are_never_converted_in_memory():
    given = tensors(16, 4096, 14336)
    torch.compiler.reset()
    compiled = torch.compile(scaled, backend="wavenorm")
    assert_as_accurate(compiled(*given), scaled(*given), scaled(*(each.double() for each in given)))
    torch.cuda.reset_peak_memory_stats(DEVICE)
    before = torch.cuda.memory_allocated()
    compiled(*given)
    assert torch.cuda.max_memory_allocated() - before < given[1].nbytes / 4
