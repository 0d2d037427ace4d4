"""Write a Case as the text of a stand-alone Python script, which needs only the runtime and numpy."""

import textwrap
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath

import jinja2
from packaging.version import Version

import resources
from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.case import WRONG_STAGE, Case, Outcome
from engine.diagnostics.signature import signature_of
from engine.graphs.feeds import Sizing, dtype_of, filling_of, shapes_for
from engine.graphs.graph import Graph, open_graph
from engine.inference.plan import Choice, Plan
from engine.inference.planner import Planner
from engine.models import weights
from engine.models.library import Library
from engine.providers.device_list import DeviceList
from engine.providers.devices import Device
from engine.providers.table import provider_of
from engine.worker import protocol

_MOST_EMBEDDED_BYTES = 4000


async def script_for(
    case: Case,
    outcome: Outcome,
    library: Library,
    devices: DeviceList,
    packages: Mapping[str, str],
    *,
    safety_checks: bool = False,
) -> str:
    """Return a script for another computer, which is given the model's path. It is written for these `packages`."""
    if case.graph:
        return graph_script(case, outcome, await off_loop(open_graph, Path(case.model.name)), packages, devices)
    plan = await Planner(library, devices).plan_for(Choice.of(case), safety_checks=safety_checks)
    beside = {"graph": "repro-graph.onnx", "adapter": "repro-adapter.onnx_adapter"} if plan.mount.file else {}
    return await genai_script(plan, case, outcome, devices, packages, beside, PureWindowsPath(case.model.name).name)


async def genai_script(
    plan: Plan,
    case: Case,
    outcome: Outcome,
    devices: DeviceList,
    packages: Mapping[str, str],
    beside: Mapping[str, str],
    folder: str,
) -> str:
    """Return a script that runs the model in `folder`. `beside` names the files that lie next to it, by their kind."""
    genai = next((version for name, version in packages.items() if name.startswith("onnxruntime-genai")), None)
    if genai is None:
        raise UserError("No onnxruntime-genai package is installed, so no script can be written for it.")
    return _template("repro.py.jinja").render(
        **_header(outcome, packages),
        release=Version(genai).release,
        load=plan.load,
        binding=plan.load.binding,
        gpu_name=_name_to_look_for(plan.device, devices),
        folder=folder,
        request=(await plan.prepare(case)).request,
        beside=beside,
    )


def can_embed(graph: Graph) -> bool:
    return not weights.files_of(graph.model) and graph.model.ByteSize() <= _MOST_EMBEDDED_BYTES


def graph_script(
    case: Case, outcome: Outcome, graph: Graph, packages: Mapping[str, str], devices: DeviceList, *, embed: bool = False
) -> str:
    """Return a script that runs a bare graph on made-up inputs. With `embed`, the graph is inside the script."""
    assert case.graph
    shapes, device = shapes_for(graph, case.graph.shapes, {}, Sizing()), devices.resolve(case.device)
    binding = provider_of(device).binding(device)
    inputs = [
        (
            value.name,
            shapes[value.name],
            dtype_of(value).name,
            filling_of(value, shapes[value.name], case.graph.integers),
        )
        for value in graph.inputs
    ]
    return _template("repro_graph.py.jinja").render(
        **_header(outcome, {name: version for name, version in packages.items() if "genai" not in name}),
        binding=binding,
        gpu_name=_name_to_look_for(device, devices),
        file=PureWindowsPath(case.model.name).name,
        embedded=textwrap.wrap(graph.model.SerializeToString().hex(), 110) if embed else None,
        inputs=inputs,
        needs_real_inputs=bool(case.graph.inputs),
        level=protocol.OPTIMIZATIONS[case.options.optimization or "all"],
        tolerance=case.graph.tolerance if outcome.stage == WRONG_STAGE else None,
    )


def _name_to_look_for(device: Device, devices: DeviceList) -> str | None:
    """Return the name of a DirectML GPU if there are several. With one, the script need not look for it."""
    peers = [each for each in devices.usable() if each.provider == device.provider]
    return device.name if provider_of(device).uses_direct3d and len(peers) > 1 else None


def _header(outcome: Outcome, packages: Mapping[str, str]) -> dict[str, str]:
    """Return the texts for a script's docstring, which nothing in them can end."""
    wanted = [f"{name}=={packages[name]}" for name in packages if name.startswith("onnxruntime") or name == "numpy"]
    texts = {
        "failure": str(signature_of(outcome)),
        "packages": " ".join(wanted + ["numpy"] * ("numpy" not in packages)),
    }
    return {key: " ".join(text.replace("\\", "/").replace('"', "'").split()) for key, text in texts.items()}


def _template(name: str) -> jinja2.Template:
    loader = jinja2.FunctionLoader(resources.read_text)
    environment = jinja2.Environment(loader=loader, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.filters["py"] = _literal
    return environment.get_template(name)


def _literal(value: object) -> str:
    """Return a value as Python source, spread over several lines if it is a long dict or list of tokens."""
    if isinstance(value, list) and len(text := repr(value)) > 100 and all(isinstance(item, int) for item in value):
        return "[\n{}\n]".format(textwrap.fill(text[1:-1], 116, initial_indent="    ", subsequent_indent="    "))
    if isinstance(value, dict) and len(repr(value)) > 80:
        return "{\n" + "".join(f"    {key!r}: {item!r},\n" for key, item in value.items()) + "}"
    return repr(value)
