"""Every import points one way, and only the parts that launch or compile kernels import Triton."""

import ast
import graphlib
from pathlib import Path

import wavenorm

ROOT = Path(wavenorm.__file__).parent
MODULES = {
    ".".join(("wavenorm", *path.relative_to(ROOT).with_suffix("").parts)): path for path in ROOT.rglob("*.py")
}


def imported(module):
    """Yield the modules that one imports, inside its functions too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in MODULES else node.module


def part(module):
    """Name the folder or top-level file that holds a module."""
    return [*module.split("."), "__init__"][1]


OWN = {module: {each for each in imported(module) if each.startswith("wavenorm")} for module in MODULES}


# Each part may import only those on the lines above its own.
LAYERS = [
    {"_kernels", "_tuning", "_version"},
    {"_core"},
    {"_runtime"},
    {"_dispatch", "_modules"},
    {"_rownorm", "_channelnorm"},
    {"_gemm", "_routing", "compat", "nn", "ops"},
    {"_functions", "_rewrite"},
    {"_plan", "_patch"},
    {"_verify"},
    {"_cli"},
    {"__init__", "__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def test_imports_go_down_the_layers():
    assert {*map(part, MODULES)} == LEVELS.keys()
    upward = [
        (module, other)
        for module, others in OWN.items()
        for other in others
        if part(other) != part(module) and LEVELS[part(other)] >= LEVELS[part(module)]
    ]
    assert upward == []


def test_modules_form_no_cycle():
    # This raises with the members of any cycle.
    assert set(graphlib.TopologicalSorter(OWN).static_order()) >= OWN.keys()


def test_the_rewriter_imports_no_kernel():
    for module, others in OWN.items():
        if part(module) in ("_rewrite", "_patch"):
            assert [each for each in others if "kernels" in each] == [], module


def test_no_planner_or_reference_imports_triton():
    users = {module for module in MODULES if any(each.startswith("triton") for each in imported(module))}
    device_code = {each for each in users if "kernels." in each and not each.endswith(".arguments")}
    # The others need only its version and its exceptions.
    others = {"wavenorm._cli.bench.run", "wavenorm._gemm.autotune", "wavenorm._cli.inspect"}
    assert {*map(part, users - device_code - others)} == {"_runtime"}
