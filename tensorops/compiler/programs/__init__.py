"""The passes for a computation of many nodes, such as a traced function. `pipeline` lists them in order."""
