"""The library under kills, a second process, a lost drive and damaged files."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from engine.base import settings, staging
from engine.base.errors import UserError
from engine.base.files import disk_bytes
from engine.models import moving, upkeep
from engine.models.convert import convert
from engine.models.folder import file_hashes
from engine.models.library import Library
from engine.models.pull import pull_model
from engine.models.tiny import write_tiny_checkpoint
from engine.service import Service
from tests.support import ROOT, case, dmlchat_json
from tests.support.library_faults import OWNERS, quietly


@pytest.fixture
def library(hub, checkpoint, tiny):
    hub.publish("acme/tiny", checkpoint)
    hub.publish("acme/ready", tiny)
    return Service().library


def pull(library, address="acme/tiny", precision=None, report=quietly):
    return pull_model(library, address, None, precision, "cpu", report)


def move(folder, report=quietly):
    other = Service()
    return moving.move_library(other.library, other.settings, folder, report)


def listed(library):
    return {each.name: each for each in upkeep.inventory(library)[0]}


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def lose_the_conversion_and_cut_the_checkpoint(home):
    shutil.rmtree(home / "cpu")
    cut(home / "source/model.safetensors")


@pytest.mark.timeout(600)
def test_kills_and_races_leave_every_model_whole_and_its_own_and_hide_no_file(hub, tmp_path):
    for seed, owner in enumerate(OWNERS):
        write_tiny_checkpoint(source := tmp_path / "sources" / owner / "tiny", seed=seed, num_hidden_layers=1)
        hub.publish(f"{owner}/tiny", source)
    convert(tmp_path / "sources" / "red" / "tiny", tmp_path / "ready", "cpu", "int8")
    hub.publish("red/ready", tmp_path / "ready")
    rounds = 200 if sys.platform == "linux" else 8  # without fork, each job has to start Python
    program = [sys.executable, "-m", "tests.support.library_faults", tmp_path, os.environ.get("SEED", "1"), str(rounds)]

    done = subprocess.run(program, cwd=ROOT, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr[-4000:]
    print(done.stdout)
    for job in ("pull", "add", "remove", "move") if rounds == 200 else ("",):
        assert f"{job} done" in done.stdout and f"{job} killed" in done.stdout


def test_two_adds_of_one_folder_give_one_model(library, checkpoint):
    with ThreadPoolExecutor() as pool:
        added = list(pool.map(lambda _: library.add(checkpoint, None, None, "cpu", quietly), range(3)))

    assert added == library.models() * 3


def test_other_weights_in_the_same_folder_are_another_model(library, tmp_path):
    write_tiny_checkpoint(source := tmp_path / "trained")
    first = library.add(source, None, None, "cpu", quietly)
    shutil.rmtree(source)
    write_tiny_checkpoint(source, seed=1)

    second = library.add(source, None, None, "cpu", quietly)

    assert second.name != first.name and file_hashes(second.path) != file_hashes(first.path)
    with pytest.raises(UserError, match="has changed since it was added"):
        library.prepare(first, "dml", quietly)


def test_a_conversion_never_lands_in_a_model_that_took_its_name(library, checkpoint, tiny):
    def replace_it(step):
        if step.done and library.find("tiny").checkpoint:
            library.remove("tiny")
            library.add(tiny, "tiny", None, "cpu", quietly)

    with pytest.raises(UserError, match="removed or replaced"):
        library.prepare(library.add(checkpoint, None, None, "cpu", quietly), "dml", replace_it)

    assert not list(library.root.rglob("*.data"))


def test_a_move_refuses_while_a_pull_runs_and_a_running_app_follows_a_later_one(library, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_PATIENCE_S", 0)
    refusals = []

    def move_meanwhile(step):
        if step.task == "convert" and not refusals:
            with pytest.raises(UserError) as raised:
                move(tmp_path / "drive")
            refusals.append(raised)

    pull(library, report=move_meanwhile)
    move(tmp_path / "drive")

    assert "is running" in str(refusals[0].value)
    assert [model.home for model in (pull(library, "acme/ready"), library.find("tiny"))] == [
        tmp_path / "drive" / name for name in ("ready", "tiny")
    ]


@pytest.mark.parametrize("leaves_its_mount_point", [False, True])
def test_nothing_is_changed_while_the_drive_is_away(library, tiny, tmp_path, leaves_its_mount_point):
    pull(library)
    drive = move(tmp_path / "drive")
    away = drive.rename(tmp_path / "another letter")
    if leaves_its_mount_point:
        drive.mkdir()

    for change in (
        lambda: move(tmp_path / "new"),
        lambda: pull(library),
        lambda: library.add(tiny, *[None] * 2, "cpu", quietly),
    ):
        with pytest.raises(UserError, match="Connect its drive"):
            change()

    assert not list(drive.glob("*"))
    dmlchat_json("models", "move", away, "--no-copy")
    assert [model.home for model in library.models()] == [away / "tiny"]


@pytest.mark.parametrize("full", ["the target", "the settings"])
def test_a_move_onto_a_full_disk_fails_before_it_copies(library, tmp_path, monkeypatch, full):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model, progress = pull(library), []
    monkeypatch.setattr(moving, "link", lambda *_: False)
    if full == "the target":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        monkeypatch.setattr(settings.JsonFormat, "write", no_room)

    with pytest.raises((UserError, OSError), match="space"):
        move(tmp_path / "drive", progress.append)

    assert not any(step.done for step in progress) and not disk_bytes(tmp_path / "drive")
    assert library.models() == [model]


def test_a_move_takes_along_a_model_that_uses_anothers_folder(library, tmp_path):
    library.add(pull(library).path, "borrower", None, "cpu", quietly)

    move(tmp_path / "drive")

    assert [each.damage for each in listed(library).values()] == [[], []]


def test_an_interrupted_download_is_shown_until_it_is_discarded(library):
    def stop(step):
        if step.task == "convert":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pull(library, report=stop)

    (download,) = dmlchat_json("models", "list")["unfinished"]
    assert download["address"] == "acme/tiny" and download["disk_bytes"] >= download["total_bytes"] > 1_000_000
    dmlchat_json("models", "remove", "acme/tiny")
    assert disk_bytes(library.root) == 0


def test_what_the_first_release_left_is_swept_and_the_users_folders_stay(library, home):
    for name in "models/.partial/x/cpu", "models/.removed-1", "models/.moving-1", "runtimes/.partial-1", "models/mine":
        (home / name).mkdir(parents=True)
        (home / name / "file").write_text("x")

    assert dmlchat_json("models", "list")["models"] == []

    assert list(home.rglob("file")) == [home / "models/mine/file"]


@pytest.mark.parametrize(
    ("address", "damage", "downloads"),
    [
        ("acme/tiny", lambda home: cut(home / "cpu/model.onnx.data"), []),
        ("acme/tiny", lambda home: (home / "cpu/tokenizer_config.json").unlink(), []),
        ("acme/tiny", lose_the_conversion_and_cut_the_checkpoint, ["model.safetensors"]),
        ("acme/tiny", lambda home: (home / "model.json").unlink(), []),
        ("acme/ready", lambda home: cut(home / "ready/model.onnx.data"), ["model.onnx.data"]),
        ("acme/ready", lambda home: (home / "ready/genai_config.json").unlink(), ["genai_config.json"]),
    ],
)
def test_a_damaged_model_is_marked_and_repair_fetches_only_what_it_must(library, hub, address, damage, downloads):
    model = pull(library, address)
    before = file_hashes(model.path)
    damage(model.home)
    assert listed(library)[model.name].damage
    hub.downloads.clear()

    upkeep.repair_model(library, model.name, "cpu", quietly)

    assert not listed(library)[model.name].damage and file_hashes(model.path) == before
    assert [name for name, _ in hub.downloads] == downloads


def test_the_commands_mark_a_damaged_model_and_repair_it_without_the_hub(library, hub):
    cut(pull(library).path / "model.onnx")
    hub.refusal = 404, {}

    assert [each["damaged"] for each in dmlchat_json("models", "list")["models"]] == [True]
    assert dmlchat_json("models", "repair", "tiny", "--device", "cpu")["name"] == "tiny"
    assert dmlchat_json("ask", "Hi", "--max-tokens", 1, "--device", "cpu")["status"] == "ok"


async def test_adding_a_damaged_model_again_repairs_it_but_the_users_own_files_are_left_alone(
    service, checkpoint, tiny, tmp_path
):
    cut((await service.add(checkpoint, "cpu", quietly)).path / "model.onnx.data")
    cut((await service.add(shutil.copytree(tiny, tmp_path / "own"), "cpu", quietly)).path / "model.onnx.data")

    await service.add(checkpoint, "cpu", quietly)

    assert (await service.ask(case("tiny"))).status == "ok"
    with pytest.raises(UserError, match=r"cannot be repaired.*truncated.*no other copy"):
        upkeep.repair_model(service.library, "own", "cpu", quietly)


@pytest.mark.parametrize("content", [None, "{"])
def test_a_model_without_an_entry_costs_only_itself_and_can_be_added_or_removed(library, checkpoint, tiny, content):
    library.add(tiny, "good", None, "cpu", quietly)
    for name in "first", "second":
        for entry in library.add(checkpoint, name, None, "cpu", quietly).home.glob("*model.json"):
            entry.write_text(content) if content else entry.unlink()
    assert {name: bool(each.damage) for name, each in listed(library).items()} == {"first": 1, "good": 0, "second": 1}

    library.add(checkpoint, "first", None, "cpu", quietly)
    library.remove("second")

    assert [model.name for model in library.models()] == list(listed(library)) == ["first", "good"]


def test_precisions_share_one_checkpoint_which_is_counted_and_can_be_freed(library, hub, checkpoint, tmp_path):
    weights_bytes = (checkpoint / "model.safetensors").stat().st_size
    first, _ = pull(library), pull(library, precision="int4")
    library.prepare(first, "dml", quietly)
    library = Library(move(tmp_path / "drive"))
    sizes = {file.stat().st_ino: file.stat().st_size for file in library.root.rglob("*") if file.is_file()}

    assert [name for name, _ in hub.downloads].count("model.safetensors") == 1
    assert sum(each.disk_bytes for each in listed(library).values()) == pytest.approx(sum(sizes.values()), abs=9)
    assert weights_bytes <= dmlchat_json("models", "free", "tiny")["freed_bytes"] < 2 * weights_bytes

    assert not list(library.root.rglob("*.safetensors")) and not any(each.damage for each in listed(library).values())
    with pytest.raises(UserError, match="models repair"):
        library.prepare(library.find("tiny-int4"), "dml", quietly)
    assert upkeep.repair_model(library, "tiny-int4", "dml", quietly).path_for("dml").exists()
