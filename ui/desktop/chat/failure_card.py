"""The card that the transcript shows for a failed run: what happened, at which stage, and what to do about it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace
from PySide6.QtWidgets import QFrame

from engine import models
from engine.base import off_loop
from engine.case import Outcome
from engine.diagnostics import Fix, Run, fixes_for
from engine.inference import outcome_facts, outcome_headline
from ui.desktop.chat.state import ChatState
from ui.desktop.diagnostics.findings import facts_grid, finding_text
from ui.desktop.dialogs import confirm
from ui.desktop.widgets import Button, Icon, Label, column, row


class FailureCard(QFrame):
    def __init__(self, outcome: Outcome, buttons: list[Button]) -> None:
        super().__init__()
        self.setProperty("role", "failure")
        self.outcome, self.buttons = outcome, buttons
        facts = facts_grid(outcome_facts(outcome))
        title = row(Icon("alert-circle-outline", "danger", 20), Label(outcome_headline(outcome), "danger", wrap=True))
        unknown = column(Label("The cause is unknown. A report gathers what is needed to find it.", wrap=True))
        cause = finding_text(outcome.findings[0]) if outcome.findings else unknown
        notices = [Label(notice, "muted", wrap=True) for notice in outcome.notices if outcome.stage == "idle"]
        self.setLayout(column(title, cause, facts, *notices, row(*buttons, None), spacing=10, margins=14))

    def show_fixes(self, shown: bool) -> None:
        """Show or hide the buttons that offer fixes. The last button, Report, always stays."""
        for button in self.buttons[:-1]:
            button.setVisible(shown)


def offer_fixes(
    state: ChatState, outcome: Outcome, run: Callable[[], Run | None], again: Callable[[], None]
) -> FailureCard:
    """Return the card for a failed run, with a button for each fix that may help, and one for a report.

    `run` returns the run to report. `again` is called once a fix is in place, to repeat what failed.
    """
    controller = state.controller

    def apply(fix: Fix) -> None:
        if fix.context and (settings := state.conversation.chat.settings).context:  # it overrides the app's context
            state.configure(replace(settings, context=fix.context))
        if fix.allow_code:
            controller.spawn(ask_about_code(fix.allow_code))
        else:
            controller.apply(fix, again)

    async def ask_about_code(folder: Path) -> None:
        async def allow(code: models.NativeCode) -> None:
            await off_loop(models.allow_code, code)
            controller.apply(Fix(""), again)

        if code := await off_loop(lambda: models.native_code(models.open_folder(folder))):
            title = "Allow the model's code"
            confirm(card, title, code.question, "Allow", lambda: controller.spawn(allow(code)))

    fixes = fixes_for(outcome, controller.service.devices.devices, controller.service.library)
    if outcome.stage != "idle" and not any(fix.force for fix in fixes):
        fixes.append(Fix("Try again"))
    report = Button("Report", lambda: controller.report_requested.emit(run()), "bug-outline")
    card = FailureCard(outcome, [*(Button(fix.label, partial(apply, fix)) for fix in fixes), report])
    return card
