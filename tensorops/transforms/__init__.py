"""What PyTorch and JAX transform: a call as plain data, and its gradients, tangents and batched forms."""
