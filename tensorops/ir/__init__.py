"""The intermediate representation: einsum notation, `Computation`, and a NumPy interpreter for it."""
