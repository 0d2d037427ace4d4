"""Guess a reply's next tokens from the chat itself, which pays when a model copies or corrects a text."""

_MATCH_TOKENS, _MOST_GUESSES = 2, 7  # a guess costs a quarter of a step, which a match of one token does not repay


class Guesser:
    """Proposes what followed an earlier occurrence of the latest tokens. A longer match earns more guesses."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], list[int]] = {}  # the positions that come after each run of tokens
        self._indexed = _MATCH_TOKENS

    def guess(self, tokens: list[int]) -> list[int]:
        """Return guesses for what follows `tokens`, which may only have grown since the last call."""
        for position in range(self._indexed, len(tokens)):
            self._followers.setdefault(tuple(tokens[position - _MATCH_TOKENS : position]), []).append(position)
        self._indexed = max(self._indexed, len(tokens))
        places = self._followers.get(tuple(tokens[-_MATCH_TOKENS:]), [])[-32:]
        length, place = max(((_match_length(tokens, place), place) for place in places), default=(0, 0))
        return tokens[place : place + length]


def _match_length(tokens: list[int], place: int) -> int:
    length = _MATCH_TOKENS
    while length < min(place, _MOST_GUESSES) and tokens[place - length - 1] == tokens[-length - 1]:
        length += 1
    return length
