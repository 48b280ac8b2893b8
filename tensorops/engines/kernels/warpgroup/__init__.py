"""The warpgroup kernel: a contraction on Hopper's `wgmma`, which gathers its operands and scatters its result in place.

Each multiprocessor holds one block, which takes tile after tile. One warpgroup fills a ring of stages, and two others
multiply them. The right operand is rewritten as panels, by the producers or by a kernel that runs first. The left one
is packed likewise, or is gathered as it is and reaches the tensor cores through the consumers' registers. Single
precision is multiplied as float16 parts, with a scale for each row and column of each stage.
"""
