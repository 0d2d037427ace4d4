"""The checks of one backend on one device. They run in order, on one worker where they can."""

import dataclasses
import statistics
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from engine.base.units import format_bytes
from engine.case import Case, Message, Outcome
from engine.diagnostics.diagnoser import Diagnoser
from engine.diagnostics.self_test import self_test_case
from engine.events import Event, GpuMemory, ModelLoaded
from engine.inference.host import ModelHost
from engine.lab.full_check import specimens
from engine.lab.full_check.results import NotTriedError, expect, succeeded
from engine.models.library import Library
from engine.providers import usage
from engine.providers.device_list import DeviceList
from engine.providers.devices import CPU, Device
from engine.providers.table import provider_of
from engine.shared_types import BackendName

TOLERANCE = 0.15  # in log-probability. fp16 stays under 0.08, and another adapter moves it by more than 1
_LEAK_REPLIES = 8
# What one reply may leave behind, which allows for a heap that grows once.
# GenAI is known to leak on a GPU, which is why its worker is replaced now and then.
_LEAK_BYTES: dict[BackendName, int] = {"direct": 8 * 2**20, "genai": 48 * 2**20}


@dataclass(frozen=True)
class Reference:
    """A Case, and what GenAI on the CPU made of it without a cache."""

    case: Case
    outcome: Outcome


@dataclass(frozen=True)
class References:
    plain: Reference  # without log-probabilities, for which a GPU picks each token by itself
    first: Reference
    turns: list[Reference]  # of a longer conversation
    adapters: list[Reference]

    @staticmethod
    async def make(library: Library, devices: DeviceList, adapters: list[Path]) -> "References":
        host = ModelHost(library, devices, reviewer=Diagnoser(library, devices))
        host.options.adjust = lambda request: dataclasses.replace(request, reuse=False)

        async def run(case: Case) -> Reference:
            return Reference(case, succeeded(await host.run(case)))

        try:
            first = await run(specimens.question())
            plain = await run(replace(self_test_case(CPU), options=replace(first.case.options, logprobs=None)))
            turns = [turn := await run(specimens.question(specimens.LONG_PREAMBLE))]
            turns.append(await run(specimens.question(*turn.case.messages, Message("assistant", turn.outcome.text))))
            return References(plain, first, turns, [await run(specimens.question(adapter=each)) for each in adapters])
        finally:
            await host.close()


class BackendChecks:
    """Each public method but `close` is a check, which returns its detail if it passes."""

    def __init__(
        self, library: Library, devices: DeviceList, device: Device, backend: BackendName, references: References
    ) -> None:
        self._device, self._backend, self._references = device, backend, references
        self._host = ModelHost(library, devices, self._on_event, Diagnoser(library, devices))
        self._latest: Outcome | None = None
        self._memory: GpuMemory | None = None
        self._loads = 0
        self.speed = 0.0  # of the self-test model, in tokens a second

    async def close(self) -> None:
        await self._host.close()

    async def result(self) -> str:
        plain = self._references.plain
        text = (await self._run(plain.case)).text
        expect(text == plain.outcome.text, f"It wrote {text!r} where the CPU wrote {plain.outcome.text!r}.")
        difference = await self._match(self._references.first)
        return f"The same tokens as the CPU, with log-probabilities within {difference:.3f}."

    async def evidence(self) -> str:
        seen = self._ran().device
        assert seen
        expect(seen.id == self._device.id, f"The model ran on {seen.name} instead.")
        expect(seen.verified, seen.evidence)
        return seen.evidence

    async def cache(self) -> str:
        self._ran()
        difference = max([await self._match(turn) for turn in self._references.turns])
        reused, total = self._ran().reused_tokens, self._ran().prompt_tokens
        if self._backend == "genai" and not provider_of(self._device).can_rewind:
            return f"The second turn is within {difference:.3f} of the CPU's. GenAI keeps no cache on this provider."
        expect(reused, "The second turn read the whole conversation again.")
        return f"The second turn reused {reused} of its {total} tokens, and is within {difference:.3f} of the CPU's."

    async def memory(self) -> str:
        self._ran()
        if self._memory is None:
            expect(not self._device.luid, "Windows gave no figures for the worker's video memory.")
            raise NotTriedError("The driver gives no figures for a process's video memory.")
        used, budget = self._memory.used_bytes, self._memory.budget_bytes
        figures = f"The worker holds {format_bytes(used)} of a budget of {format_bytes(budget)}"
        expect(0 < used <= budget, f"{figures}, which cannot be right for so small a model.")
        return f"{figures}."

    async def leaks(self) -> str:
        self._ran()
        case, loads = self._references.first.case, self._loads
        case = replace(case, options=replace(case.options, logprobs=None))
        ram, video, speeds = [], [], []
        for _ in range(1 + _LEAK_REPLIES):
            speeds.append((await self._run(case)).tokens_per_second or 0)
            ram.append(usage.memory_bytes(self._host.worker_pid or 0) or 0)
            video.append(self._memory.used_bytes if self._memory else 0)
        self.speed = statistics.median(speeds)
        if self._loads != loads:
            raise NotTriedError("The worker was replaced meanwhile, which frees whatever it leaked.")
        in_ram, in_video = (max(0, each[-1] - each[0]) // _LEAK_REPLIES for each in (ram, video))
        figures = f"{format_bytes(in_ram)} of RAM" + f" and {format_bytes(in_video)} of video memory" * any(video)
        limit = _LEAK_BYTES[self._backend]
        expect(
            max(in_ram, in_video) <= limit, f"Each reply left {figures} behind, and the limit is {format_bytes(limit)}."
        )
        return f"Each reply left {figures} behind."

    async def adapters(self) -> str:
        self._ran()
        one, other = self._references.adapters
        differences, loads = [await self._match(one)], self._loads
        differences += [await self._match(other), await self._match(one)]
        expect(self._loads == loads, "The replies are right, but each change of adapter loaded the model again.")
        return f"Two adapters took turns without a reload, within {max(differences):.3f} of the CPU."

    def _ran(self) -> Outcome:
        if self._latest is None:
            raise NotTriedError("The model does not run here.")
        return self._latest

    async def _run(self, case: Case) -> Outcome:
        self._latest = succeeded(await self._host.run(replace(case, device=self._device.key, backend=self._backend)))
        return self._latest

    async def _match(self, reference: Reference) -> float:
        difference = specimens.departure(await self._run(reference.case), reference.outcome)
        expect(difference <= TOLERANCE, f"Its log-probabilities differ from the CPU's by {difference:.2f}.")
        return difference

    def _on_event(self, event: Event) -> None:
        if isinstance(event, GpuMemory):
            self._memory = event
        self._loads += isinstance(event, ModelLoaded)
