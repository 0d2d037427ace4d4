"""The Compare tab, which checks whether the chosen model gives the same results on the chosen GPU as on the CPU."""

from engine.base import UserError
from engine.inference import Choice
from engine.lab import Comparison, Job, compare_with_cpu
from ui.desktop.lab.parts import Pane, result_card
from ui.desktop.lab.workbench import Workbench
from ui.desktop.widgets import Button, Label, row

_ABOUT = (
    "A GPU can give wrong results without any error. This runs the same tokens on the GPU and on the CPU, and names "
    "the first node whose output differs."
)


class ComparePane(Pane):
    def __init__(self, bench: Workbench) -> None:
        controls = row(Label("It uses the model and the GPU that are chosen at the top.", wrap=True))
        super().__init__(bench, _ABOUT, controls)
        self.start = self.start_button("Compare", lambda: bench.begin(self._run))
        controls.addWidget(self.start)
        self.result: Comparison | None = None
        self.repair: Button | None = None

    async def _run(self, job: Job) -> None:
        controller = self.bench.controller
        if controller.model is None:
            raise UserError("There is no model to compare. Get one in the Models view.")
        self.result = self.repair = None
        self.show_results()
        runtime = controller.service.host.options.runtime
        choice = Choice(controller.model, controller.device, runtime=runtime, backend=controller.backend)
        self.result = result = await compare_with_cpu(job, choice)
        title, *lines = result.sentences()
        where = Label(
            f"{result.model} on {job.devices.resolve(result.device).label}, backend {result.backend}",
            "small",
            wrap=True,
        )
        if result.repairable:
            self.repair = Button("Use a repaired copy", lambda: self.bench.begin(self._repair), "wrench-outline")
        self.show_results(
            result_card(result.status, title, lines, where, *([row(self.repair, None)] if self.repair else []))
        )

    async def _repair(self, job: Job) -> None:
        """Add a copy of the model that computes its norms in fp32, select that copy, and compare again."""
        assert self.result
        controller = self.bench.controller
        chosen = controller.model
        copy = await controller.service.spell_out_norms(self.result.model, self.result.device, job.report)
        if controller.model == chosen:
            controller.select(model=copy.name)
            await self._run(job)
        else:  # the user has chosen another model meanwhile
            controller.offer_model(copy)
