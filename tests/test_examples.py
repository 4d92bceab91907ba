"""The example and the code in the docs run as they stand."""

import re

import pytest
from support import ROOT, run_python

PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if "```python" in page.read_text()
]


def test_a_transformer_trains_alike_with_either_norms():
    printed = run_python(
        ROOT / "examples" / "train_transformer.py", "--steps", "6", without=["TRITON_INTERPRET"]
    )
    losses = [tuple(map(float, line.split()[1:])) for line in printed.splitlines() if re.match(r" *\d", line)]
    assert len(losses) == 6
    assert [ours for ours, _ in losses] == pytest.approx([theirs for _, theirs in losses], abs=2e-5)
    assert losses[-1][0] < 0.9 * losses[0][0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert run_python("-c", f"{code}\nprint('done')").endswith("done\n")
