"""What the commands share for the backends: the --backend option, and the check that `auto` waits for on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from engine import base, lab
from engine.base import UserError
from ui.cli.output import warn
from ui.cli.running import on_ctrl_c

if TYPE_CHECKING:
    from engine.case import Outcome
    from engine.service import Service

CHECK_LIMIT_S = 45


def backend_option(default: str) -> Callable[[Any], Any]:
    """Return the --backend option. `default` says in words what happens without it."""
    return click.option(
        "--backend",
        type=click.Choice(["auto", "direct", "genai"]),
        help=f"What runs the model: DML Chat's own decode loop, ONNX Runtime GenAI, or the better one. {default}",
    )


async def check_backends(service: Service, outcome: Outcome) -> None:
    """After a reply, run the check that decides what `auto` means on its GPU, unless that is decided already."""
    import asyncio  # slow to import, and `dmlchat --help` does without it

    if outcome.status != "ok" or outcome.finish_reason == "stopped" or not service.host.awaits_check():
        return
    warn("Checking the direct backend on this GPU. This happens once for each model; Ctrl+C skips it.")
    running = asyncio.ensure_future(decide_backend(service, CHECK_LIMIT_S))
    with on_ctrl_c(running.cancel):
        await asyncio.wait([running])
    if not running.cancelled():
        running.result()


async def decide_backend(service: Service, limit_s: float | None) -> None:
    """Check both backends with the model that ran last, and say which of them `auto` means from now on."""
    import asyncio  # as above

    host = service.host
    check = await base.off_loop(lambda: lab.SpotCheck(service.library, service.devices, host.choice))
    try:
        await asyncio.wait_for(check.run("genai", host.unload), limit_s)
    except TimeoutError:
        await base.off_loop(check.give_up)
    except (UserError, OSError) as error:
        await base.off_loop(check.give_up, f"The direct backend could not be checked. {base.describe(error)}")
    if pick := await base.off_loop(check.pairing.pick):
        warn(f"From now on, the backend auto means {pick.name} here. {pick.reason}")
    if check.failure:
        await base.off_loop(service.last_run.save, check.failure)
        warn("To pack that check for a bug report, run: dmlchat report --out report.zip")
