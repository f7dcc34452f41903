"""Merge passes: named match-and-rewrite rules, run to a fixed point."""

from mnnjax.frontend.passes import activations, canonicalize, cleanup, convolution_folding, resizing
from mnnjax.frontend.passes.engine import RULES, Event, Rewriter, Rule, merge, rule
