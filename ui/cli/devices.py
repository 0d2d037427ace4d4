"""The `dmlchat devices` command, which lists the devices that can run a model."""

import click

from engine import providers
from engine.base import format_bytes
from ui.cli.output import json_option, print_json, print_table, warn
from ui.cli.running import open_service


@click.command()
@json_option
def devices(as_json: bool) -> None:
    """List the GPUs and the CPU, and show which one 'auto' means. On Windows, each GPU is also offered with WebGPU."""
    service = open_service()
    found, auto = service.devices, service.device("auto")
    if found.problem:
        warn(found.problem)
    if as_json:
        print_json({"devices": found.devices, "auto": auto.id})
        return
    print_table(
        ("Device", "Name", "Provider", "Kind", "Memory", "Driver"),
        (
            (
                f"{device.id} (auto)" if device is auto else device.id,
                device.name,
                providers.provider_of(device).title if device.usable else "none",
                device.kind,
                format_bytes(device.memory_bytes),
                device.driver or "",
            )
            for device in found.devices
        ),
    )
