"""The `.mnn` file format: bytes to `Graph` and back."""
