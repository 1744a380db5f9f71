"""One answer in the making: its tokens go in, and text and a reason to finish come out."""

from collections.abc import Sequence

from moorage.builtin.requests import Sampling
from moorage.builtin.text import Decode, Detokenizer, StopScanner


class Choice:
    def __init__(self, index: int, prompt: Sequence[int], sampling: Sampling, seed: int, decode: Decode) -> None:
        self.index = index
        self.prompt = prompt
        self.sampling = sampling
        self.seed = seed
        self.tokens = 0
        self.finish_reason: str | None = None
        self._detokenizer = Detokenizer(decode, prompt)
        self._scanner = StopScanner(sampling.stop, sampling.include_stop_str_in_output)

    def add(self, token: int) -> str:
        """The text to send for this token. Sets `finish_reason` on the last."""
        self.tokens += 1
        is_stop_token = token in self.sampling.stop_token_ids
        is_last = is_stop_token or self.tokens == self.sampling.max_tokens
        is_shown = not is_stop_token or self.sampling.include_stop_str_in_output
        text = self._detokenizer.add(token) if is_shown else ""
        if is_last:
            text += self._detokenizer.flush()
        if self.tokens > self.sampling.min_tokens:
            text = self._scanner.add(text)
        if is_last or self._scanner.stopped:
            self.finish_reason = "stop" if is_stop_token or self._scanner.stopped else "length"
            text += self._scanner.flush()
        return text
