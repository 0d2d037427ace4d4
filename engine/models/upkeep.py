"""Say what state each model of the library is in, repair a damaged one, and free the space of a checkpoint."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from engine.base.errors import UserError
from engine.base.files import delete, disk_bytes, rename
from engine.base.progress import Progress, Reporter
from engine.base.staging import Job, Unfinished
from engine.models import conversions, converting
from engine.models.abilities import Ability, abilities_of
from engine.models.damage import damage_in, unlike_manifest
from engine.models.entries import CHECKPOINT, LostEntryError, Model, homes_in, read_model, write_entry
from engine.models.library import Library


@dataclass(frozen=True)
class Condition:
    """One home in the library, as the user sees it. It has no `model` if its entry is lost."""

    name: str
    home: Path
    model: Model | None
    disk_bytes: int
    checkpoint_bytes: int  # the part of `disk_bytes` that `free_checkpoint` would delete
    damage: list[str]
    abilities: list[Ability]


def inventory(library: Library) -> tuple[list[Condition], list[Unfinished]]:
    """Return all that takes space in the library: the models, whole or not, and the unfinished downloads."""
    found = []
    for home in homes_in(library.root):
        try:
            found.append(condition_of(read_model(home)))
        except LostEntryError as error:
            found.append(Condition(home.name, home, None, disk_bytes(home), 0, [str(error)], []))
        except UserError:
            continue  # a newer release's, which Library.scan reports
    unfinished = [] if library.place.problem else library.staging.unfinished()
    return [each for each in found if each.home.exists()], unfinished


def condition_of(model: Model) -> Condition:
    kept = disk_bytes(model.checkpoint) if model.entry.source and model.checkpoint else 0
    return Condition(
        model.name, model.home, model, model.disk_bytes, kept, damage_of_model(model), abilities_of(model.path)
    )


def damage_of_model(model: Model) -> list[str]:
    """Return a sentence for each missing or damaged file in any of a model's GenAI folders."""
    findings = (finding for folder in model.folders.values() for finding in damage_in(folder))
    return [*filter(None, [model.entry_problem]), *(finding.evidence for finding in findings)]


def repair_model(library: Library, name: str, provider: str, report: Reporter) -> Model:
    """Check a model's downloaded files against the hub's hashes, fetch the bad ones, and convert it again.

    It is also converted for `provider`.
    """
    with converting.working_on(library.staging, _named(library, name), report) as (job, model):
        if model.entry_problem:
            with library.staging.guard():
                write_entry(converting.still_there(job, model).home, model.entry)
        is_in_place = not model.entry.source or _verify_download(library, job, model, report)
        if model.checkpoint:
            for layout in dict.fromkeys([*model.folders, provider]):
                is_in_place &= converting.reconvert(library.staging, job, model, layout, report)
    if not is_in_place:
        raise UserError(f"{model.name} is in use. Eject it in every DML Chat window; its next load ends the repair.")
    if damage := damage_of_model(model := read_model(model.home)):
        origin = "The repository has it that way." if model.entry.source else "DML Chat has no other copy of it."
        raise UserError(f"{model.name} cannot be repaired. {damage[0]} {origin} Get the model again, or remove it.")
    return model


def whole(library: Library, model: Model, provider: str, report: Reporter) -> Model:
    """Return a model that was just added or pulled, after repairing it if it was in the library already, damaged."""
    if (model.is_ours and damage_of_model(model)) or model.entry_problem:
        return repair_model(library, model.name, provider, report)
    return model


def free_checkpoint(library: Library, name: str, report: Reporter) -> tuple[Model, int]:
    """Delete the checkpoint that we downloaded for a model, and return the model and how many bytes that freed.

    Other precisions of the same model share the checkpoint, so it is deleted for them too.
    """
    model, freed_bytes = _named(library, name), 0
    if not (model.entry.source and model.checkpoint):
        raise UserError(f"DML Chat keeps no checkpoint for {model.name}, so there is nothing to free.")
    for sharer in _sharers_of(library, model.entry.source, model.entry.revision):
        with converting.working_on(library.staging, sharer, report) as (job, current), library.staging.guard():
            for folder in conversions.pending_folder(current.home / CHECKPOINT), current.home / CHECKPOINT:
                with contextlib.suppress(FileNotFoundError):
                    aside = rename(folder, job.work / folder.name)
                    freed_bytes += sum(file.stat().st_size for file in aside.iterdir() if file.stat().st_nlink == 1)
                    delete(aside)
    return model, freed_bytes


def _sharers_of(library: Library, source: str, revision: str | None) -> list[Model]:
    """Return the models that were downloaded from one commit of a repository."""
    return [model for model in library.models() if (model.entry.source, model.entry.revision) == (source, revision)]


def _verify_download(library: Library, job: Job, model: Model, report: Reporter) -> bool:
    """Mend the files that came from the hub. Without the hub, a checkpoint that looks whole has to do."""
    from engine.models.pull import download_again  # imports the hub's package, which is slow

    try:
        return download_again(library, job, model, report)
    except UserError as error:
        if not (model.checkpoint and model.checkpoint.is_dir()) or any(unlike_manifest(model.checkpoint)):
            raise
        report(Progress(f"The checkpoint could not be compared with the hub's. {error}", is_notice=True))
        return True


def _named(library: Library, name: str) -> Model:
    model = library.find(name)
    if model.home == model.path:
        raise UserError(f"{name} is a folder, and not a model of the library. {library.offer()}")
    return model
