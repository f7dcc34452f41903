"""Vector kernels that Python generates with llvmlite, and that run as XLA's custom calls or without XLA.

- `primitives.py`: the heavy operations, which ops bind in place of their reference implementations.
- `operations.py` and `*_operations.py`: which kernels compute each of those.
- `selection/`: the jaxpr pass that fuses epilogues and replaces those primitives with kernel calls.
- `library/`: one file per kernel, with the function that schedules it.
- `codegen/`: the builder that kernels are written in, and their compilation to object code.
- `execution/`: the custom call handler, the runner, the thread pool, the arenas and the linker.
"""
