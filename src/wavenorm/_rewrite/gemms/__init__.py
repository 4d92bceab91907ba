"""The pass that fuses a matrix product with its neighbours."""
