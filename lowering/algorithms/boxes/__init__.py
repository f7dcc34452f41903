"""What the detection ops are built from."""
