"""What is computed for one element: the operator table, traced functions, formulas, reductions and semirings."""
