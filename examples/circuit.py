"""One amplitude of a random quantum circuit as a tensor network, against the full state vector.

It loads the path from plans/circuit.json. Pass --save to search again and replace that file,
and --gpu to run on CuPy arrays.
"""

import sys
from pathlib import Path

import numpy as np

import tensorops as to

if "--gpu" in sys.argv:
    import cupy as xp
else:
    xp = np

PLAN = Path(__file__).resolve().parent.parent / "plans" / "circuit.json"
SIDE, LAYERS = 4, 12
QUBITS = SIDE * SIDE

rng, grid, gates = np.random.default_rng(0), np.arange(QUBITS).reshape(SIDE, SIDE), []
for layer in range(LAYERS):
    lines, start = (grid, grid.T)[layer // 2 % 2], layer % 2
    for pair in zip(lines[:, start:-1:2].flat, lines[:, start + 1 :: 2].flat, strict=True):
        unitary = np.linalg.qr(rng.normal(size=(4, 4)) + 1j * rng.normal(size=(4, 4)))[0]
        gates.append((unitary.reshape(2, 2, 2, 2), pair))

# A label is a qubit and the number of gates that it has passed.
zero, depth = xp.asarray([1, 0j]), [0] * QUBITS
network = [item for qubit in range(QUBITS) for item in (zero, [(qubit, 0)])]
for gate, pair in gates:
    network += [xp.asarray(gate), [(qubit, depth[qubit] + later) for later in (1, 0) for qubit in pair]]
    for qubit in pair:
        depth[qubit] += 1
network += [item for qubit in range(QUBITS) for item in (zero, [(qubit, depth[qubit])])]

with to.Contraction(*network, [], memory_limit="96KiB") as amplitude:  # So small a limit makes it slice.
    if "--save" in sys.argv:
        amplitude.save_plan(PLAN)
    amplitude.load_plan(PLAN)
    value = complex(amplitude.execute(*network[::2]))
    print(f"{len(network) // 2} operands, {amplitude.explain().slices} slices: {value:.12f}")

state = np.zeros((2,) * QUBITS, complex)
state.flat[0] = 1
for gate, pair in gates:
    state = np.moveaxis(np.tensordot(gate, state, ((2, 3), pair)), (0, 1), pair)
assert abs(value - state.flat[0]) < 1e-12
print("The results agree.")
