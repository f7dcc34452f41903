"""Generic programs: launch tables that are computed from the input sizes, so a new size needs no compile.

- `patterns.py`: which input sizes become symbols.
- `partition.py`: the parts of a graph before and after ops such as Where.
- `tracing.py`: the graph as a jaxpr with symbolic sizes, split into stages at sizes that depend on data.
- `scheduling.py`: one stage as kernel launches and NumPy steps, for all sizes that pass its guards.
- `host_primitives.py`: the primitives that a generic program may run in NumPy.
- `schedule.py`: the result, which can be stored, and its execution.
"""
