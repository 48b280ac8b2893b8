"""The sparse kernels, which run a step of a block-sparse contraction in one launch, as a table describes it.

Each block of the result is a job: a sum of matrix products, whose rows, columns and terms may each span several modes.
A job is cut into items, and one warp or one thread block computes all of an item, so nothing is added atomically.
Extents and strides are in the table, so one compilation serves a dtype.
"""
