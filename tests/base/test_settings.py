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
