"""Whatever was written against a release, or saved with one, keeps working."""

import json
import warnings

import pytest
import torch
from support import DEVICE, ROOT
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

import wavenorm as wn
from golden import interface, train_and_evaluate, tunings

RELEASES = sorted((ROOT / "tests" / "golden").glob("[0-9]*"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def load(path):
    return torch.load(path, map_location=DEVICE, weights_only=False)


def operators(release):
    names = json.loads((release / "interface.json").read_text())
    return {f"{name.removeprefix('torch.ops.')}.default" for name in names if name.startswith("torch.ops.")}


def assert_same(actual, expected):
    """The files hold float32 results from the interpreter, and a GPU sums in another order."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def assert_behaves_as_stored(case):
    results = train_and_evaluate(case["module"], case["arguments"])
    assert_same(results, case["results"])
    assert results[0].stride() == case["results"][0].stride()


@each_release
def test_signatures_schemas_and_flags_only_gain(release):
    old, new = json.loads((release / "interface.json").read_text()), interface.describe()
    assert {name: new.get(name) for name in interface.breaks(old, new)} == {}


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: 0, True),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_a_break_is_told_from_an_addition(function, compatible, monkeypatch):
    monkeypatch.setattr(wn, "quantize", lambda a, b=1, *, c=2: 0)
    old = interface.describe()
    monkeypatch.setattr(wn, "quantize", function)
    assert interface.breaks(old, interface.describe()) == ([] if compatible else ["wavenorm.quantize"])


@each_release
def test_pickled_modules_keep_their_options(release):
    for case in load(release / "modules.pt"):
        assert type(case["module"]) is getattr(wn.nn, case["class"])
        assert_behaves_as_stored(case)


@each_release
def test_pickled_models_are_still_patched(release, launches):
    for case in load(release / "patched.pt"):
        launches.clear()
        assert_behaves_as_stored(case)
        # Forward, backward and evaluation.
        assert len(launches) == 3 * len(case["module"])
        wn.unpatch(case["module"])
        assert_same(case["module"](case["arguments"][0]), case["results"][-1])
        assert len(launches) == 3 * len(case["module"])


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name)
def test_pickled_blocks_are_still_fused(release, launches, monkeypatch):
    monkeypatch.setattr("wavenorm._patch.host_policy._MIN_BLOCK_VALUES", 0)
    assert_behaves_as_stored(load(release / "blocks.pt"))
    # A norm and a GLU in forward, backward and evaluation.
    assert len(launches) == 6


@each_release
def test_pickled_formats_and_codes_keep_their_meaning(release):
    stored = load(release / "quantized.pt")
    assert stored["constants"] == (wn.MXFP4, wn.MXFP8)
    for quant, old, values in stored["cases"]:
        new = wn.rms_norm_quant(stored["input"], values.shape[-1], quant=quant, **stored["options"])
        assert_same(old.dequantize(), values)
        assert_same((new.dequantize(), new.residual, new.output), (values, old.residual, old.output))


@each_release
@torch.no_grad()
def test_pickled_symbolic_traces_still_run(release):
    stored = load(release / "traced.pt")
    assert_same(stored["graph"](*stored["arguments"]), stored["results"])


@each_release
def test_exported_programs_run_every_operator(release, launches):
    called = []
    for path in release.glob("*.pt2"):
        program, stored = move_to_device_pass(torch.export.load(path), DEVICE), load(path.with_suffix(".pt"))
        called += [str(node.target) for node in program.graph.nodes if "wavenorm" in str(node.target)]
        with torch.no_grad():
            assert_same(pytree.tree_leaves(program.module()(*stored["arguments"])), stored["results"])
    earlier = (operators(each) for each in RELEASES[: RELEASES.index(release)])
    assert set(called) >= operators(release).difference(*earlier)
    assert len(launches) == len(called)


@each_release
def test_the_planners_honour_every_choice_in_a_tuning_file(release, tmp_path):
    with warnings.catch_warnings(action="error"):
        tuned, untuned = map(tunings.present_h100, (release / "tuning", tmp_path))
    (path,) = (release / "tuning").iterdir()
    for kind, entry in json.loads(path.read_text())["entries"].items():
        way = "backward" if "backward" in kind else "forward"
        chosen, default = (tunings.passes(each, *entry["cases"][0])[way] for each in (tuned, untuned))
        assert chosen != default, kind
        setting, _, value = entry["variant"].partition("=")
        shown = {"threads": chosen[0].num_warps * 32, "rows": chosen[0].tile[0]}
        assert setting not in shown or shown[setting] == int(value), kind
