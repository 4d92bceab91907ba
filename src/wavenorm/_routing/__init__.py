"""Takes a call to the kernels, to a traced op or to the reference, for any family of norms."""
