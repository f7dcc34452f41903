"""The settings that `load` takes."""

from collections.abc import Collection
from dataclasses import dataclass, field
from numbers import Integral

from mnnjax.frontend.errors import InputError, check_name
from mnnjax.frontend.limits import Limits
from mnnjax.frontend.passes import RULES
from mnnjax.frontend.schema.op_types import OP_TYPES, Trait

_CHOICES = {
    "precision": ("float32", "bfloat16"),
    "kernels": ("auto", "xla"),
    "layout": ("fast", "literal"),
    "batch": ("auto", "rows", "whole"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    precision: str = "float32"  # of the operands of convolutions and matrix products
    kernels: str = "auto"  # "xla" compiles the reference implementations, without generated kernels
    layout: str = "fast"  # "literal" holds NC4HW4 tensors packed and emits every conversion
    skip_rules: Collection[str] = ()  # names of merge rules, or "all"
    batch: str = "auto"  # a first axis longer than the file's 1: "rows" run alone, or the input runs "whole"
    threads: int | None = None  # the most that one call uses; by default one per core
    limits: Limits = field(default_factory=Limits)
    # Set by exports alone: the instruction set to compile for, on any machine that has it.
    cpu: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {choices}, got {getattr(self, name)!r}")
        if self.threads is not None:
            if not isinstance(self.threads, Integral) or self.threads <= 0:
                raise InputError(f"threads must be a positive integer, got {self.threads!r}")
            object.__setattr__(self, "threads", int(self.threads))
        names = (self.skip_rules,) if isinstance(self.skip_rules, str) else tuple(self.skip_rules)
        for name in names:
            check_name(name, [*RULES, "all"], "there is no merge rule")
        object.__setattr__(self, "skip_rules", tuple(sorted(names)))

    def skipped_rules(self) -> set[str]:
        """Return the names of the merge rules that must not run."""
        if "all" in self.skip_rules:
            return set(RULES)
        skipped = set(self.skip_rules)
        if self.layout == "literal":  # these rules drop layout conversions
            skipped |= {"inverse_conversions", "matmul_from_conv", "grouped_conv_from_slices"}
        if any(Trait.OVERRIDDEN in op_type.traits for op_type in OP_TYPES.values()):
            skipped |= {name for name, rule in RULES.items() if rule.is_built_in and rule.roots}
        return skipped
