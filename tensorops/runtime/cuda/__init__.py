"""All that needs a CUDA driver. It is imported only when a GPU is first used."""
