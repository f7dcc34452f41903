"""What the control-flow ops are built from."""
