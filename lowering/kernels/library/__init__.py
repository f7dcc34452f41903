"""One file per kernel. `emit_*` functions generate code, and `schedule_*` functions return launches."""
