"""Offer a stronger model once the starter, which is chosen for its small download, has given its first answer."""

from engine import models
from engine.base import format_bytes, off_loop
from engine.chats import Turn
from ui.desktop.banners import Suggestion
from ui.desktop.controller import Controller


class StrongerModelOffer:
    """Makes the offer at most once each time the app runs, and only while the starter is the user's only model."""

    def __init__(self, controller: Controller, banner: Suggestion) -> None:
        self._controller, self._banner, self._is_made = controller, banner, False

    def on_reply_ended(self, turn: Turn) -> None:
        controller = self._controller
        has_answered = turn.outcome is not None and turn.outcome.status == "ok"
        is_starter = [model.entry.source for model in controller.models] == [models.STARTER]
        if has_answered and is_starter and not self._is_made and not controller.is_transferring:
            self._is_made = True
            controller.spawn(self._offer())

    async def _offer(self) -> None:
        controller, service = self._controller, self._controller.service
        budget = await off_loop(service.budget_bytes, controller.device)
        if offer := models.step_up(service.device(controller.device), budget, controller.models):
            text = (
                f"The starter is very small. {offer.name} gives much better answers, and suits this computer. "
                f"It is a download of {format_bytes(offer.download_bytes)}."
            )
            self._banner.offer(text, "Get it", lambda: controller.pull(offer.address))
