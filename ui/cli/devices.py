"""dmlchat devices"""

import click

from ui.cli.output import json_option, print_json, print_table, warn


@click.command()
@json_option
def devices(as_json: bool) -> None:
    """List the GPUs and the CPU, and show which one 'auto' means."""
    from engine.base.units import format_bytes
    from engine.providers.devices import PROVIDER_NAMES, DeviceList

    found = DeviceList()
    auto = found.resolve("auto")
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
                PROVIDER_NAMES[device.provider] if device.usable else "none",
                device.kind,
                format_bytes(device.memory_bytes),
                device.driver or "",
            )
            for device in found.devices
        ),
    )
