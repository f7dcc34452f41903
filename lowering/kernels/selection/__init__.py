"""The jaxpr pass that fuses epilogues and replaces heavy primitives with kernel calls."""
