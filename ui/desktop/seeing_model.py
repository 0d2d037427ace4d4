"""Offer a model that can see, when an image is attached and the chosen model cannot."""

import asyncio

from engine import models
from engine.base import format_bytes, off_loop
from ui.desktop.banners import Suggestion
from ui.desktop.chat.state import ChatState


class SeeingModelOffer:
    def __init__(self, state: ChatState, banner: Suggestion) -> None:
        self._state, self._banner = state, banner
        self._considered: object = None  # the model and the images, so that typing does not bring the offer back
        self._task: asyncio.Task[None] | None = None
        state.draft_changed.connect(self._on_changed)
        state.controller.selection_changed.connect(self._on_changed)

    def _on_changed(self) -> None:
        controller, images = self._state.controller, [file.name for file in self._state.draft.attachments if file.image]
        if self._considered != (controller.model, images):
            self._considered = controller.model, images
            if images and not controller.is_transferring:
                self._task = controller.spawn_instead(self._task, self._offer())

    async def _offer(self) -> None:
        controller, service = self._state.controller, self._state.controller.service
        known = controller.models
        seeing = await off_loop(lambda: [each.name for each in known if "vision" in models.abilities_of(each.path)])
        if controller.model in seeing:
            return
        lack = f"{controller.model} cannot see images." if controller.model else "An image needs a model that can see."
        if seeing:
            self._banner.offer(f"{lack} {seeing[0]} can.", "Use it", lambda: controller.select(model=seeing[0]))
            return
        budget = await off_loop(service.budget_bytes, controller.device)
        if offer := models.able_to_see(service.device(controller.device), budget):
            text = (
                f"{lack} {offer.name} can, and is a download of {format_bytes(offer.download_bytes)} or a little more."
            )
            self._banner.offer(text, "Get it", lambda: controller.pull(offer.address))
        else:
            controller.problem.emit(f"{lack} The catalog has none that fits this device. Search under Models.")
