"""What the int8 and uint8 ops are built from."""
