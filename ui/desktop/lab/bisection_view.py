"""Show a bisect in one of the Lab's tabs, while it runs and once it has ended."""

from engine.lab import Bisection, Job
from ui.desktop.lab.parts import Pane, card, grid_of, result_card
from ui.desktop.widgets import CopyButton, row


class BisectionView:
    def __init__(self, pane: Pane) -> None:
        self._pane = pane
        self._tested: list[tuple[str, tuple[str, str]]] = []
        pane.show_results()

    def on_result(self, release: str, status: str, words: str) -> None:
        self._tested.append((status, (release, words)))
        self._pane.show_results(card("Tested so far", grid_of(("Release", "Result"), self._tested)))

    def show(self, result: Bisection, job: Job) -> None:
        lines = result.sentences()
        ranges = grid_of(("Releases", "Result"), ((each.status, (each.span, each.result)) for each in result.ranges))
        copied = "\n".join([*(f"{each.span}: {each.result}" for each in result.ranges), *lines])
        title = (
            f"The result changes after {result.last_same}" if result.first_changed else "No release changes the result"
        )
        worst = next((each.status for each in result.ranges if each.status != "ok"), "ok")
        buttons = row(*self._pane.issue_buttons(job), CopyButton(lambda: copied, "Copy", ""), None)
        self._pane.show_results(
            result_card(worst, title, lines, ranges, buttons),
            card("Each release that was tested, in order", grid_of(("Release", "Result"), self._tested)),
        )
