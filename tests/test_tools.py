"""`wavenorm inspect`, `check` and `tune`."""

import dataclasses
import json

import pytest
import torch
from support import DEVICE, planning_for, run_python

import wavenorm as wn
from wavenorm import _cli, _store
from wavenorm._bench import run, timing
from wavenorm._bench.cases import Case
from wavenorm._kernels.arguments import Steps
from wavenorm._routing.caches import forget_plans
from wavenorm._runtime import launch
from wavenorm._target import device_target
from wavenorm._tools import check, tune
from wavenorm._tuning import Tuner

NAME = "Some GPU"


def test_inspect_prints_json_for_an_absent_gpu():
    arguments = [
        "inspect",
        "--target",
        "gfx942:sramecc+:xnack-",
        "--op",
        "rms",
        "--shape",
        "4096x5120",
        "--json",
    ]
    found = json.loads(run_python("-m", "wavenorm", *arguments, without=["TRITON_INTERPRET"]))
    assert [each["kernel"] for each in found] == ["row_forward", "row_backward", "sum_partials"]
    for each in found:
        assert (each["spills"], each["load_bytes"]) == (0, 16)
        assert 0 < each["registers"] * each["occupancy"] <= 512
        assert each["shared_bytes"] <= 65536


def test_inspect_names_a_bad_target(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(SystemExit, match="2"):
        _cli.main(["inspect", "--target", "mi300"])
    assert "target must name a GPU" in capsys.readouterr().err


def test_check_passes(capsys):
    assert _cli.main(["check"]) == 0
    printed = capsys.readouterr().out
    assert "PASSED: 47 of 47" in printed
    assert f"torch: {torch.__version__}" in printed


def test_check_fails_when_a_kernel_is_broken(monkeypatch, capsys, request):
    def broken(each, tensor_named):
        """Turn LayerNorm's centring off, and give the GEMM no arguments."""
        if each.kernel == "gemm":
            raise RuntimeError("it does not compile")
        return [
            value._replace(centred=False) if isinstance(value, Steps) else value
            for value in sound(each, tensor_named)
        ]

    sound = launch.kernel_arguments
    monkeypatch.setattr(launch, "kernel_arguments", broken)
    monkeypatch.setattr(check, "_RAGGED", ())
    kept = ("narrow", "residual", "product of many rows")
    monkeypatch.setattr(check, "SAMPLES", {name: check.SAMPLES[name] for name in kept})
    forget_plans()
    request.addfinalizer(forget_plans)
    assert _cli.main(["check"]) == 1
    printed = capsys.readouterr().out
    assert "narrow: " in printed
    assert "product of many rows: RuntimeError: it does not compile" in printed
    assert "FAILED: 1 of 3" in printed


@pytest.fixture
def tuner(tmp_path, monkeypatch):
    """A tuner with an empty store. Its `clock` maps a pass and a variant's name, and a case, to a time."""
    monkeypatch.setenv("WAVENORM_CACHE_DIR", str(tmp_path))
    tuner = Tuner(NAME)
    target = dataclasses.replace(device_target(torch.empty(0, device=DEVICE).device), tuner=tuner)
    monkeypatch.setattr(tune, "device_target", lambda device: target)

    def device_us(contender, case, device):
        chosen = {kind.split(", ")[1]: name for kind, name in tuner.choices.items()}
        return [tuner.clock(way, chosen.get(way), case) for way in ("forward", "backward")]

    monkeypatch.setattr(timing, "device_us", device_us)
    with planning_for(target):
        yield tuner


def stored():
    return {key.split(", ")[1]: name for key, name in _store.load(NAME).items()}


def test_tune_stores_the_winner_and_the_planner_prefers_it(tuner, capsys):
    times = {
        ("forward", "more threads"): 90.0,
        ("forward", "more rows"): 95.0,
        ("backward", "more stages"): 98.0,
    }
    tuner.clock = lambda way, name, case: times.get((way, name), 100.0)
    assert _cli.main(["tune", "--shape", "8x1024"]) == 0
    assert stored() == {"forward": "more threads", "backward": None}
    assert "more threads 100.0 90.0" in " ".join(capsys.readouterr().out.split())

    def warps(rows, tuner):
        target = dataclasses.replace(tune.device_target(DEVICE), tuner=tuner)
        with pytest.MonkeyPatch.context() as patch, torch.no_grad():
            patch.setattr("wavenorm._plan.device_target", lambda device: target)
            case = Case("rms", (rows, 1024))
            return wn.plan(wn.rms_norm, **case.tensors(DEVICE), **case.options()).launches[0].num_warps

    # A later process, at any row count and without gradients too.
    assert warps(8, Tuner(NAME)) == warps(300, Tuner(NAME)) == 2 * warps(8, Tuner("Another GPU"))


def test_tune_leaves_no_case_slower(tuner):
    tuner.clock = lambda way, name, case: 100.0 if name is None else {8: 50.0, 16: 102.0}[case.shape[0]]
    assert _cli.main(["tune", "--shape", "8x64", "--shape", "16x64"]) == 0
    assert stored()["forward"] is None


def test_tune_keeps_no_variant_that_is_wrong(tuner, monkeypatch):
    tuner.clock, sound = lambda way, name, case: 100.0 if name is None else 50.0, run.check
    wrong = run.Result("", ["output is off"])
    monkeypatch.setattr(run, "check", lambda *given: wrong if any(tuner.choices.values()) else sound(*given))
    assert _cli.main(["tune", "--shape", "8x64"]) == 0
    assert stored() == {"forward": None, "backward": None}


def test_an_interrupted_search_keeps_what_it_had_found(tuner):
    def clock(way, name, case):
        if way == "backward" and name is not None:
            raise KeyboardInterrupt
        return 50.0 if name == "more rows" else 100.0

    tuner.clock = clock
    assert _cli.main(["tune", "--shape", "8x64"]) == 130
    assert stored() == {"forward": "more rows"}


@pytest.mark.parametrize(
    "case",
    [
        Case("add_layer", (37, 200)),
        Case("chan_rms", (2, 24, 5, 8)),
        Case("group_silu", (2, 64, 6, 6), channels_last=True),
        pytest.param(Case("batch_relu", (4, 3, 48, 48)), marks=pytest.mark.split),
    ],
    ids=str,
)
def test_every_variant_is_right_and_an_unknown_one_is_ignored(case, tuner):
    kinds, _ = tune._survey([case], tuner, DEVICE)
    assert len(kinds) == 2
    for name in [*{name for names, _ in kinds.values() for name in names}, "a later release's", [1]]:
        tuner.choices = dict.fromkeys(kinds, name)
        forget_plans()
        assert run.check(case, DEVICE).faults == [], name
