"""`Service.runner`, as programs written for the first release know it. New code uses `Service.host`."""

from engine.case import Case, Outcome
from engine.inference.host import ModelHost
from engine.inference.plan import Choice


class ReleasedRunner:
    """Passes each call on to a ModelHost. Programs use it to stop a reply that `Service.ask` is waiting for."""

    def __init__(self, host: ModelHost) -> None:
        self._host = host

    @property
    def worker_pid(self) -> int | None:
        return self._host.worker_pid

    @property
    def choice(self) -> Choice:
        return self._host.choice

    @property
    def capture(self) -> bool:
        return self._host.options.capture

    @capture.setter
    def capture(self, on: bool) -> None:
        self._host.options.capture = on

    @property
    def runtime(self) -> str | None:
        return self._host.options.runtime

    @runtime.setter
    def runtime(self, name: str | None) -> None:
        self._host.options.runtime = name

    async def run(self, case: Case, *, guarded: bool = True, force: bool = False) -> Outcome:
        return await self._host.run(case, force=force, safety_checks=guarded)

    def stop(self) -> None:
        """Stop the reply that is running, or is next to run. Those behind it go on."""
        for reply in self._host.replies[:1]:
            reply.cancel()

    def preload(self, choice: Choice) -> None:
        self._host.preload(choice)

    async def eject(self) -> None:
        await self._host.unload()
