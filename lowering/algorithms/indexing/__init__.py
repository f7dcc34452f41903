"""Finding, reading and writing elements by position, in forms that are fast in XLA."""
