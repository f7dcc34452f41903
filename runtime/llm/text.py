"""Decodes generated tokens one at a time, without splitting a character or showing part of a stop string."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"  # what an incomplete UTF-8 sequence decodes to


class TextStream:
    def __init__(self, decode: Callable[[list[int]], str], stop_strings: Sequence[str]) -> None:
        self._decode, self._stop_strings = decode, stop_strings
        # Decoding depends on the preceding token, so the window starts with some that are already decoded.
        self._window: list[int] = []
        self._context_count = self._taken_length = 0
        self._held_text = ""
        self.is_stopped = False

    def add_token(self, token_id: int) -> str:
        """Return the text that is now final."""
        self._window.append(token_id)
        text = self._decode(self._window)
        complete_text = text.rstrip(_REPLACEMENT)
        self._held_text += complete_text[self._taken_length :]
        self._taken_length = max(self._taken_length, len(complete_text))
        if text == complete_text and (context := self._decode(recent := self._window[self._context_count :])):
            self._window, self._context_count, self._taken_length = recent, len(recent), len(context)
        starts = [index for stop in self._stop_strings if (index := self._held_text.find(stop)) >= 0]
        self.is_stopped = bool(starts)
        end = min(starts) if starts else self._find_partial_stop()
        text, self._held_text = self._held_text[:end], self._held_text[end:]
        return text

    def flush(self) -> str:
        """Return the text that was held back."""
        return "" if self.is_stopped else self._held_text + self._decode(self._window)[self._taken_length :]

    def _find_partial_stop(self) -> int:
        text = self._held_text
        starts = (
            i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop_strings)
        )
        return next(starts, len(text))
