import json

from engine.base.settings import SettingsFile


def test_damaged_settings_are_set_aside(tmp_path):
    (tmp_path / "settings.json").write_text("{half")

    settings = SettingsFile(tmp_path / "settings.json")
    settings.update(theme="dark")

    assert "damaged" in settings.problem
    assert [path.read_text() for path in tmp_path.glob("settings.damaged*")] == ["{half"]
    assert SettingsFile(tmp_path / "settings.json").values.theme == "dark"


def test_settings_from_a_newer_release_are_never_overwritten(tmp_path):
    (path := tmp_path / "settings.json").write_text('{"version": 99}')

    settings = SettingsFile(path)
    settings.update(theme="dark")

    assert "newer" in settings.problem and path.read_text() == '{"version": 99}'


def test_settings_that_a_newer_release_saves_while_this_one_runs_are_not_overwritten(tmp_path):
    settings = SettingsFile(path := tmp_path / "settings.json")
    settings.update(theme="light")
    path.write_text('{"version": 99}')

    settings.update(theme="dark")

    assert path.read_text() == '{"version": 99}'
    assert "newer" in settings.problem and settings.values.theme == "dark"


def test_a_setting_that_only_a_later_release_knows_and_another_processs_change_are_kept(tmp_path):
    settings = SettingsFile(path := tmp_path / "settings.json")
    path.write_text('{"version": 1, "server_port": 1234, "runtime": "0.13.1"}')

    settings.update(theme="dark")

    assert json.loads(path.read_bytes()).items() >= {"server_port": 1234, "runtime": "0.13.1", "theme": "dark"}.items()
