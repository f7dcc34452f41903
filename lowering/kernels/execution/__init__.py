"""Runs compiled kernels: the custom call handler, the runner, the thread pool, the arenas and the linker."""
