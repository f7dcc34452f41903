"""A language model: prompts in, tokens and text out."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from mnnjax.frontend.errors import InputError
from mnnjax.runtime.interface.feeds import as_names
from mnnjax.runtime.llm.chat import ChatFormat, Message
from mnnjax.runtime.llm.sampling import SamplingOptions, sample_token
from mnnjax.runtime.llm.summary import create_summary
from mnnjax.runtime.llm.text import TextStream
from mnnjax.runtime.workbench.report import Report

if TYPE_CHECKING:
    from mnnjax.runtime.llm.decoder import Decoder
    from mnnjax.runtime.llm.tokenizer import TokenizerFile

type Prompt = str | Sequence[int] | np.ndarray | Sequence[Message]
type FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Chunk:
    """One generated token. `text` is empty while a character or a possible stop string is incomplete."""

    text: str
    token_id: int
    finish_reason: FinishReason | None  # set in the last chunk


@dataclass(frozen=True)
class Generation:
    """A finished reply. `token_ids` include the token that ended it; `text` doesn't."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_token_count: int
    reused_token_count: int  # of the prompt, whose state an earlier call left
    prefill_seconds: float  # until the first token, with any compilation
    decode_seconds: float

    @property
    def generated_token_count(self) -> int:
        return len(self.token_ids)

    @property
    def prefill_tokens_per_second(self) -> float:
        return (
            (self.prompt_token_count - self.reused_token_count) / self.prefill_seconds
            if self.token_ids
            else 0.0
        )

    @property
    def decode_tokens_per_second(self) -> float:
        return (len(self.token_ids) - 1) / self.decode_seconds if len(self.token_ids) > 1 else 0.0


class LanguageModel:
    """What `load_llm` returns. Calls from several threads take turns."""

    def __init__(
        self,
        directory: Path,
        decoder: Decoder,
        tokenizer: TokenizerFile,
        chat: ChatFormat,
        defaults: SamplingOptions,
    ) -> None:
        self._decoder, self._chat, self._compiled_tokenizer = decoder, chat, tokenizer.compiled
        self.directory, self.defaults = directory, defaults
        self.tokenizer, self.stop_token_ids = tokenizer.tokenizer, tokenizer.stop_ids
        self.context_length, self.vocabulary_size = decoder.context_length, decoder.layout.vocabulary_size

    def __repr__(self) -> str:
        return f"LanguageModel({str(self.directory)!r}, context_length={self.context_length})"

    def generate(self, prompt: Prompt, **options: Any) -> Generation:
        """Return the continuation of text or token ids, or the reply to a list of chat messages.

        `options` are the fields of `defaults`. Raises InputError for an invalid prompt or option.
        """
        prompt_ids, settings = self._prepare_request(prompt, options)
        prompt_length, times, results = len(prompt_ids), [time.perf_counter()], []
        for result in self._generate_chunks(prompt_ids, settings):
            results.append(result)
            times.append(time.perf_counter())
        chunks = [chunk for chunk, _ in results]
        first_token_time = times[min(len(chunks), 1)]
        return Generation(
            "".join(chunk.text for chunk in chunks),
            [chunk.token_id for chunk in chunks],
            (chunks[-1].finish_reason if chunks else None) or "length",
            prompt_length,
            results[0][1] if results else 0,
            first_token_time - times[0],
            times[-1] - first_token_time,
        )

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Chunk]:
        """Like `generate`, but yield each token as soon as it is chosen."""
        return (chunk for chunk, _ in self._generate_chunks(*self._prepare_request(prompt, options)))

    def compute_logits(self, token_ids: Prompt) -> np.ndarray:
        """Return float32 [token, vocabulary]. Row `i` scores the token that follows `token_ids[: i + 1]`."""
        return self._decoder.compute_all_logits(self._encode_prompt(token_ids, self.context_length))

    def apply_chat_template(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """Return the token ids of `messages`. `variables`, such as `enable_thinking`, reach the template."""
        return self._encode_text(
            self._chat.render(messages, variables), add_special_tokens=not self._chat.template
        )

    def summary(self) -> Report:
        """Return a report of the model's sizes, layers and sampling defaults."""
        return create_summary(self._decoder, self.defaults)

    def reset(self) -> None:
        """Discard the state that the next prompt could reuse."""
        self._decoder.reset()

    def compile(self) -> None:
        """Compile the programs of `generate` now, instead of at their first use."""
        self._decoder.compile_programs()

    def export(self, *, cpus: Sequence[str] | None = None) -> Path:
        """Save the compiled programs in the model's directory, for `load_llm(directory, trust=True)`.

        `cpus` are the instruction sets to compile for, as in `Model.export`.
        """
        from mnnjax.runtime.llm.programs_file import write_programs

        return write_programs(self.directory, self._decoder, as_names(cpus or ()))

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
            return self._compiled_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids
        except KeyboardInterrupt, SystemExit:
            raise
        except BaseException as error:  # a Rust panic is no Exception
            raise InputError(f"the tokenizer can't encode the prompt: {error}") from None

    def _encode_prompt(self, prompt: Any, max_length: int) -> list[int]:
        if isinstance(prompt, str):
            prompt = self._encode_text(prompt, add_special_tokens=True)
        elif isinstance(prompt, Sequence) and any(isinstance(item, Mapping) for item in prompt):
            prompt = self.apply_chat_template(prompt)
        try:
            ids = np.asarray(prompt)
        except ValueError:
            ids = np.asarray(None)
        if ids.shape == (0,):
            raise InputError("expected a prompt of at least one token, got none")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InputError(f"expected text, a list of token ids or a list of messages, got {prompt!r:.80}")
        row_count = self._decoder.embeddings.row_count
        if len(invalid := ids[(ids < 0) | (ids >= row_count)]):
            raise InputError(f"expected token ids from 0 to {row_count - 1}, got {invalid[0]}")
        if len(ids) > max_length:
            raise InputError(
                f"the prompt has {len(ids)} tokens, but context_length={self.context_length} allows "
                f"{max_length}; shorten it, or pass a larger context_length to load_llm"
            )
        return ids.tolist()

    def _prepare_request(
        self, prompt: Prompt, options: Mapping[str, Any]
    ) -> tuple[list[int], SamplingOptions]:
        settings = self.defaults.override(options)
        if invalid := [each for each in settings.logit_bias if not 0 <= each < self.vocabulary_size]:
            raise InputError(
                f"expected token ids below {self.vocabulary_size} in logit_bias, got {invalid[0]}"
            )
        return self._encode_prompt(prompt, self.context_length - 1), settings

    def _generate_chunks(self, token_ids: list[int], options: SamplingOptions) -> Iterator[tuple[Chunk, int]]:
        """Yield each chunk, with the number of prompt tokens that were reused."""
        final_length = min(len(token_ids) + options.max_new_tokens, self.context_length)
        if len(token_ids) == final_length:
            return
        rng, text_stream = (
            np.random.default_rng(options.seed),
            TextStream(self._compiled_tokenizer.decode, options.stop),
        )
        logits, reused_count = self._decoder.prefill(token_ids)
        while True:
            token_id = sample_token(logits[: self._decoder.embeddings.row_count], token_ids, options, rng)
            token_ids.append(token_id)
            is_eos = token_id in self.stop_token_ids and not options.ignore_eos
            text = "" if is_eos else text_stream.add_token(token_id)
            is_stopped = is_eos or text_stream.is_stopped
            if is_stopped or len(token_ids) == final_length:
                yield (
                    Chunk(text + text_stream.flush(), token_id, "stop" if is_stopped else "length"),
                    reused_count,
                )
                return
            yield Chunk(text, token_id, None), reused_count
            logits = self._decoder.compute_next_logits(token_ids)
