"""Device code. `arguments` is the one module here that imports without Triton."""
