"""Other libraries' entry points, on wavenorm's kernels."""
