"""Drop-in modules: torch's constructors and state dicts, with wavenorm's kernels and options."""

from wavenorm._rows.modules import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm"]
