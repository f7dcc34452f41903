"""Chooses the next token from its logits."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from mnnjax.frontend.errors import FormatError, InputError, format_suggestion
from mnnjax.runtime.llm.config import Config

_DEFAULT_MIXED_SAMPLERS = ["topK", "topP", "min_p", "temperature"]
_RANGES: dict[str, tuple[Any, float, float]] = {
    "max_new_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 1e6),
    "top_k": (Integral, 0, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 1e-6, 1e6),
}


@dataclass(frozen=True)
class SamplingOptions:
    """The keywords of `generate` and `stream`."""

    max_new_tokens: int = 512
    temperature: float = 1.0  # 0 takes the most likely token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0  # relative to the most likely token
    repetition_penalty: float = 1.0  # on the tokens of the prompt and of the reply
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        for name, (kind, low, high) in _RANGES.items():
            value: Any = getattr(self, name)
            if not (isinstance(value, kind) and low <= value <= high):
                expected = "an integer" if kind is Integral else "a number"
                raise InputError(f"expected {expected} from {low} to {high} for {name}, got {value!r}")
        if self.seed is not None and not (isinstance(self.seed, Integral) and self.seed >= 0):
            raise InputError(f"expected a non-negative integer for seed, got {self.seed!r}")
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop
        if not isinstance(stop, Sequence) or not all(isinstance(text, str) and text for text in stop):
            raise InputError(f"expected strings that aren't empty for stop, got {self.stop!r}")
        object.__setattr__(self, "stop", tuple(stop))
        if not isinstance(self.logit_bias, Mapping) or not all(
            isinstance(token_id, Integral) and isinstance(bias, Real) and bias < math.inf
            for token_id, bias in self.logit_bias.items()
        ):
            raise InputError(f"expected token ids mapped to numbers for logit_bias, got {self.logit_bias!r}")

    def override(self, keywords: Mapping[str, Any]) -> SamplingOptions:
        """A keyword whose value is None keeps the default."""
        names = [each.name for each in fields(self)]
        for name in keywords.keys() - names:
            raise InputError(
                f"there is no option {name!r}; the options are {names}{format_suggestion(name, names)}"
            )
        return replace(self, **{name: value for name, value in keywords.items() if value is not None})


def read_sampling_defaults(config: Config) -> SamplingOptions:
    """As in MNN, a setting counts only if `sampler_type` or `mixed_samplers` names its sampler."""
    kind = config.get("sampler_type", "greedy")
    samplers = config.get("mixed_samplers", _DEFAULT_MIXED_SAMPLERS) if kind == "mixed" else [kind]
    is_greedy = "greedy" in samplers or (
        kind == "penalty" and config.get("penalty_sampler", "greedy") == "greedy"
    )
    values: dict[str, Any] = {"max_new_tokens": config.get("max_new_tokens", 512)}
    values["temperature"] = 0.0 if is_greedy else config.get("temperature", 1.0)
    for name, old_name, default in [
        ("top_k", "topK", 40),
        ("top_p", "topP", 0.9),
        ("min_p", "minP", 0.1),
        ("repetition_penalty", "penalty", 1.0),
    ]:
        if name in samplers or old_name in samplers:
            values[name] = config.get(name, config.get(old_name, default))
    try:
        values["logit_bias"] = {
            int(key): bias for key, bias in config.get_section("logit_bias").values.items()
        }
        values["logit_bias"] |= dict.fromkeys(config.get("banned_tokens", []), -math.inf)
        return SamplingOptions(**values)
    except (InputError, TypeError, ValueError) as error:
        raise FormatError(f"invalid sampling settings in the config: {error}") from None


def sample_token(
    logits: np.ndarray, token_ids: Sequence[int], options: SamplingOptions, rng: np.random.Generator
) -> int:
    """Return the token that follows `token_ids`. `logits` is overwritten."""
    for token_id, bias in options.logit_bias.items():
        logits[token_id] += bias
    if options.repetition_penalty != 1:
        seen = np.array(token_ids)
        seen, penalty = seen[seen < len(logits)], options.repetition_penalty
        logits[seen] *= np.where(logits[seen] > 0, 1 / penalty, penalty)
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        raise InputError(f"expected a finite largest logit, got {logits[best]}; the weights may be corrupt")
    if options.temperature == 0:
        return best
    if 0 < options.top_k < len(logits):
        # Each of `top_k` runs has a logit that reaches this threshold, and few others do.
        threshold = logits[len(logits) % options.top_k :].reshape(options.top_k, -1).max(1).min()
        candidates = np.flatnonzero(logits >= threshold)
        candidates = candidates[np.argsort(-logits[candidates], kind="stable")[: options.top_k]]
    else:
        candidates = np.argsort(-logits) if options.top_p < 1 else np.arange(len(logits))
    with np.errstate(over="ignore"):
        weights = np.exp((logits[candidates].astype(np.float64) - logits[best]) / options.temperature)
    if options.top_p < 1:
        totals = weights.cumsum()
        weights[np.searchsorted(totals, options.top_p * totals[-1]) + 1 :] = 0
    totals = np.where(weights >= options.min_p, weights, 0).cumsum()
    return int(candidates[np.searchsorted(totals, rng.random() * totals[-1], "right")])
