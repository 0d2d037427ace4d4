"""The capture command: run someone's program, and end with its diagnosis and its report."""

from engine.base.background import off_loop
from engine.diagnostics.debug_layer import spare_layer
from engine.diagnostics.last_run import LastRun
from engine.diagnostics.machine_query import MachineFacts, query_machine
from engine.diagnostics.program_run import run_of
from engine.diagnostics.report import Report, report_of_program
from engine.events import Progress, Reporter
from engine.models.library import Library
from engine.programs.watcher import Watcher
from engine.providers.device_list import DeviceList


async def capture_program(
    watcher: Watcher, library: Library, devices: DeviceList, last_run: LastRun, report: Reporter
) -> Report:
    """Run the watcher's command, keep the run as the last one, and return its unredacted report."""
    watcher.spare_layer = await off_loop(spare_layer)
    watched = await watcher.run()
    report(Progress("Gathering versions"))
    has_levels = any(device.luid for device in devices.usable())
    run = await run_of(
        watched, library, devices, await query_machine(devices.devices) if has_levels else MachineFacts()
    )
    await off_loop(last_run.save, run)
    return await off_loop(report_of_program, run, devices, watched.minidump)
