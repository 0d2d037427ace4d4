"""Run a command's coroutine with the engine, and leave no worker behind."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from ui.cli.output import ProgressLine, warn

if TYPE_CHECKING:
    from engine.events import Event, Reporter
    from engine.service import Service

T = TypeVar("T")


def with_service(
    work: Callable[["Service", "Reporter"], Awaitable[T]], on_text: Callable[[str], None] = lambda _: None
) -> T:
    import asyncio

    from engine.events import Progress, ProgressEnded, ReplyGrew
    from engine.service import Service

    async def main(line: ProgressLine) -> T:
        def on_event(event: "Event") -> None:
            match event:
                case Progress():
                    line.show(event)
                case ProgressEnded():
                    line.clear()
                case ReplyGrew(text):
                    on_text(text)

        async with Service(on_event) as service:
            for problem in service.problems():
                warn(problem)
            return await work(service, line.show)

    with ProgressLine() as line:
        return asyncio.run(main(line))
