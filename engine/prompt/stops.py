"""End a reply at a stop string, which is never shown, however the tokens cut it."""

from collections.abc import Sequence


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.reached = False

    def push(self, text: str) -> str:
        """Return what can be shown now. An ending that may yet become a stop string is held back."""
        if self.reached:
            return ""
        text, self._held = self._held + text, ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.reached = True
            return text[: min(found)]
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                text, self._held = text[:start], text[start:]
                break
        return text

    def finish(self) -> str:
        text, self._held = self._held, ""
        return text
