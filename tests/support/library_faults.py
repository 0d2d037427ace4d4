"""Kill and race the library's jobs at random points, and check the disk after each round.

Run as `python -m tests.support.library_faults FOLDER SEED ROUNDS`, with a hub that has published FOLDER/sources. It is
a program of its own so that it can fork, which makes a round quick.
"""

import contextlib
import itertools
import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from pathlib import Path

from engine.base.errors import UserError
from engine.base.settings import SettingsFile
from engine.models import moving, upkeep
from engine.models.convert import convert
from engine.models.folder import sha256
from engine.models.library import Library
from engine.models.place import SettingsPlace
from engine.models.pull import pull_model

OWNERS = ("red", "blue")  # each has a checkpoint named "tiny", with other weights
NAMES = ("tiny", "tiny-int8", "tiny-2", "ready")
KILLED, REFUSED = 9, 3
_CHANGES = {"os.rename", "os.mkdir", "os.rmdir", "os.remove", "os.link", "socket.connect"}
_BOOKKEEPING = {"settings.json", "settings.lock", "models.lock", ".dmlchat-library"}


def quietly(_):
    pass


def open_library(folder):
    return Library(SettingsPlace(SettingsFile(folder / "home" / "settings.json")))


def act(folder, job, subject, dies_at, pause_s):
    """Do one job, and die without any clean-up just before its `dies_at`th change to the disk."""
    library, steps = open_library(folder), itertools.count()

    def on_event(event, arguments):
        if event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            if next(steps) == dies_at:
                os._exit(KILLED)
            time.sleep(pause_s)

    os.fsync = quietly  # a kill loses nothing that was written, and the disk's flushes would take most of the time
    sys.addaudithook(on_event)
    try:
        if job == "pull":
            pull_model(library, subject, None, None, "cpu", quietly)
        elif job == "add":
            library.add(folder / "sources" / subject, None, None, "cpu", quietly)
        elif job == "remove":
            library.remove(subject)
        elif job == "convert":
            library.prepare(library.find(subject), "dml", quietly)
        elif job == "repair":
            upkeep.repair_model(library, subject, "cpu", quietly)
        else:
            if subject.startswith("drive"):
                moving.link = lambda *_: False
            moving.move_library(library, library.place.settings, folder / "places" / subject, quietly)
    except UserError as error:
        expected = ("no model named", "removed or replaced", "own folder", "is running")
        assert any(words in str(error) for words in expected), error
        os._exit(REFUSED)
    os._exit(0)


def choose_job(chance, names):
    job, steps = chance.choice(
        [("pull", 110), ("add", 50), ("remove", 20), ("remove", 20), ("move", 90), ("convert", 40), ("repair", 110)]
    )
    subjects = {
        "pull": [*(f"{owner}/tiny" for owner in OWNERS), "red/ready"],
        "add": [f"{owner}/tiny" for owner in OWNERS],
        "move": ["drive D", "drive E", "same disk"],
    }
    dies_at = chance.randrange(steps) if chance.random() < 0.6 else None
    return job, chance.choice(subjects.get(job, names or NAMES)), dies_at, chance.choice([0, 0, 0.001])


def _is_small(path):
    """Whether a file is a setting, a lock or a marker, or a save of the settings that was killed."""
    return path.name in _BOOKKEEPING or path.match(".settings.json.*.tmp")


def check(folder, weights):
    """Assert that each listed model is whole and its own, and that the list accounts for every file."""
    library = open_library(folder)
    moving.sweep_library(library, library.place.settings)
    conditions, unfinished = upkeep.inventory(library)
    for each in conditions:
        assert not each.damage, each
        owner = Path(each.model.entry.origin).parent.name
        for name, path in each.model.folders.items():
            assert sha256(path / "model.onnx.data") == weights[owner, "cpu" if name == "ready" else name], each
    shown = [*(each.home for each in conditions), *(each.path.parent for each in unfinished)]
    files = (path for top in ("home", "places") for path in (folder / top).rglob("*") if path.is_file())
    hidden = [path for path in files if not any(map(path.is_relative_to, shown)) and not _is_small(path)]
    assert not hidden and not library.scan()[1], hidden
    return {each.name: each.model.entry.origin for each in conditions}


def main(folder, seed, rounds):
    weights, chance, endings, models = {}, random.Random(seed), Counter(), {}
    for owner, layout in itertools.product(OWNERS, ("cpu", "dml")):
        convert(folder / "sources" / owner / "tiny", out := folder / "expected" / owner / layout, layout, "int8")
        weights[owner, layout] = sha256(out / "model.onnx.data")
    with contextlib.suppress(UserError):  # loads what a first request needs, once for all the forks
        pull_model(Library(folder / "unused"), "no/model", None, None, "cpu", quietly)
    processes = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    for number in range(rounds):
        jobs = [choose_job(chance, list(models)) for _ in range(chance.choice([1, 2, 2, 3]))]
        print(number, jobs, file=sys.stderr, flush=True)
        actors = [processes.Process(target=act, args=(folder, *job)) for job in jobs]
        for actor in actors:
            actor.start()
        for actor, job in zip(actors, jobs, strict=True):
            actor.join()
            assert actor.exitcode in (0, KILLED, REFUSED), job
            endings[job[0], actor.exitcode] += 1
        before, models = models, check(folder, weights)
        removed = {subject for job, subject, *_ in jobs if job == "remove"}
        assert all(models.get(name) == origin for name, origin in before.items() if name not in removed), before
        for actor, (job, subject, *_) in zip(actors, jobs, strict=True):
            if job in ("pull", "add") and actor.exitcode == 0 and not removed:
                assert (subject if job == "pull" else str(folder / "sources" / subject)) in models.values()
    for (job, status), count in sorted(endings.items()):
        print(job, {0: "done", KILLED: "killed", REFUSED: "refused"}[status], count)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]), int(sys.argv[3]))
