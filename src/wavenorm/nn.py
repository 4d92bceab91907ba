"""Drop-in modules: torch's constructors and state dicts, with wavenorm's kernels and options."""

from collections.abc import Sequence as _Sequence
from typing import Any as _Any

import torch as _torch

from wavenorm._rows import functional as _functional

__all__ = ["LayerNorm", "RMSNorm"]
