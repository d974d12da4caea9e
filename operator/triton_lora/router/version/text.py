"""From tokens to pieces of text that can be sent at once and never have to be taken back."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"
# Enough for a decoder to know whether a space comes next.
_CONTEXT = 4
_LONGEST_CHARACTER = 4


class Detokeniser:
    """Decodes tokens in context: alone, one may be half a character, or lose a space."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        starts = (prompt[-_CONTEXT - more :] for more in range(_LONGEST_CHARACTER))
        whole = (each for each in starts if not decode(each).startswith(INCOMPLETE))
        self._shown = list(next(whole, prompt))
        self._waiting: list[int] = []

    def add(self, tokens: Sequence[int], is_last: bool = False) -> str:
        self._waiting += tokens
        text = self._decode(self._shown + self._waiting)
        if text.endswith(INCOMPLETE) and not is_last:
            return ""
        new = text[len(self._decode(self._shown)) :]
        if new:
            self._shown, self._waiting = self._waiting, []
        return new


class StopWords:
    """Ends the text at a stop word, and holds back what may be the start of one."""

    def __init__(self, words: Sequence[str]) -> None:
        self._words = [word for word in words if word]
        self._held = ""
        self.found = False

    def add(self, piece: str, is_last: bool = False) -> str:
        text = self._held + piece
        matches = [(at + len(word), at) for word in self._words if (at := text.find(word)) >= 0]
        if matches:
            self.found = True
            return text[: min(matches)[1]]
        longest = 0 if is_last else max(map(len, self._words), default=0)
        starts = range(max(len(text) - longest, 0), len(text))
        open_ends = (at for at in starts if any(e.startswith(text[at:]) for e in self._words))
        cut = next(open_ends, len(text))
        self._held = text[cut:]
        return text[:cut]
