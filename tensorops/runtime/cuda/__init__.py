"""Everything that needs a CUDA driver. This package is imported only when a GPU is first used."""
