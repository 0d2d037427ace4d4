"""End a reply at a stop string without showing any of it, even if the string is split across tokens."""

from collections.abc import Sequence


class StopFilter:
    """Passes a streaming reply through, up to its first stop string. `reached` is that string, once it has appeared."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.reached: str | None = None

    def push(self, text: str) -> str:
        """Add text and return what can be shown. An ending that may be the start of a stop string is held back."""
        if self.reached:
            return ""
        text, self._held = self._held + text, ""
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, self.reached = min(found)
            return text[:end]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text

    def finish(self) -> str:
        """Return the text that is still held back, once the reply has ended."""
        text, self._held = self._held, ""
        return text
