"""What is to be computed: notation, layouts, operators and the canonical problem. No data, no CUDA."""
