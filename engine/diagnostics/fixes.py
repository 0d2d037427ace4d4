"""Turn the actions that a finding suggests into fixes that the user can apply on this computer with one click."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from engine.base.errors import UserError
from engine.case import DeviceInUse, Outcome
from engine.models.entries import Model
from engine.models.folder import choose_variant, variant_configs
from engine.models.library import Library
from engine.providers.devices import CPU, Device
from engine.providers.table import provider_named, provider_of

_SHORTEST_CONTEXT = 256


@dataclass(frozen=True)
class Fix:
    """A change to make before running a failed Case again. A field that has its default changes nothing."""

    label: str
    device: str | None = None
    context: int | None = None
    force: bool = False  # load in spite of the check's warnings
    pull: str | None = None  # a Hugging Face repository from which to download the variant for the device
    add: Path | None = None  # the folder of a variant that is already on disk, to add to the library
    repair: str | None = None  # the name of a model to download or convert again
    allow_code: Path | None = None  # a model's folder, whose native code the user is to be asked about


def fixes_for(outcome: Outcome, devices: list[Device], library: Library) -> list[Fix]:
    """Return the fixes for a failed run's likeliest cause. If no cause is known, suggest another device."""
    if outcome.device is None:
        return []
    current, fixes = outcome.device, list[Fix]()
    same_gpu, other_gpu = _gpu_fixes(current, devices)
    for action in outcome.findings[0].actions if outcome.findings else ["other-gpu", "cpu"]:
        match action:
            case "cpu" if provider_of(current).is_gpu:
                fixes += [*same_gpu, Fix("Run on the CPU", device=CPU)]  # both avoid the provider that failed
            case "other-gpu" if provider_of(current).is_gpu:
                fixes += [*same_gpu, *other_gpu]
            case "shorter-context" if (half := (outcome.context or 0) // 2) >= _SHORTEST_CONTEXT:
                fixes.append(Fix(f"Use a context of {half:,}", context=half))
            case "variant" if outcome.model:
                with contextlib.suppress(UserError):
                    fixes += _variant(library.find(outcome.model), current.provider)
            case "repair" | "allow-code" if outcome.model:
                with contextlib.suppress(UserError):
                    model = library.find(outcome.model)
                    if action == "allow-code":
                        fixes.append(Fix("Allow its code…", allow_code=model.path))
                    elif model.entry.source or model.entry.checkpoint:
                        fixes.append(Fix("Repair", repair=model.name))
    if outcome.can_be_forced:
        fixes.append(Fix("Load it anyway", force=True))
    return list(dict.fromkeys(fixes))


def _gpu_fixes(current: DeviceInUse, devices: list[Device]) -> tuple[list[Fix], list[Fix]]:
    """Return the fix that uses the same GPU through its other provider, and the one that uses another GPU, if any."""
    others = [device for device in devices if device.usable and device.is_gpu and device.id != current.id]
    luid = next((device.luid for device in devices if device.id == current.id), None)
    same = [device for device in others if luid and device.luid == luid]
    rest = [device for device in others if device not in same and not device.is_alternative]
    return (
        [Fix(f"Run on this GPU with {provider_of(device).title}", device=device.key) for device in same],
        [Fix(f"Run on {device.name}", device=device.key) for device in rest[:1]],
    )


def _variant(model: Model, provider: str) -> list[Fix]:
    """Return a fix that switches to the model's variant for `provider`, if one can be downloaded or is on disk."""
    kind = provider_named(provider).title
    if model.entry.checkpoint:
        return []  # the app converts a checkpoint for each device itself, so it has no variants
    if model.entry.source:
        owner, name, *subfolder = model.entry.source.split("/")
        config = variant_configs(model.home).get(model.path.name, b"")
        is_another_kind = subfolder and choose_variant({"/".join(subfolder): config}, provider) is None
        return [Fix(f"Download the {kind} variant", pull=f"{owner}/{name}")] if is_another_kind else []
    for root in list(model.path.parents)[:2]:  # as in a cloned repository: cpu_and_mobile/X beside directml/Y
        if (root / ".git").exists() or (root / "README.md").exists():
            variants = {name: config for name, config in variant_configs(root).items() if root / name != model.path}
            if chosen := choose_variant(variants, provider):
                return [Fix(f"Use the {kind} variant", add=root / chosen)]
    return []
