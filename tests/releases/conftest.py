"""Install an earlier release from the repository's history, to hold the present code to what that release did."""

import io
import json
import subprocess
import sys
import tarfile

import pytest
import uv

from tests.support import ROOT
from tests.support.environment import bare_python

RELEASES = ["a59c08d"]


class Installed:
    """A Python that has a release installed. Its libraries are those of this environment."""

    def __init__(self, python, folder):
        self.python, self._folder = python, folder

    def run(self, *arguments, stdin=b"", status=0):
        """Run Python outside the checkout, so that it cannot import the present code."""
        done = subprocess.run([self.python, *map(str, arguments)], input=stdin, capture_output=True, cwd=self._folder)
        assert done.returncode == status, (done.stdout + done.stderr).decode(errors="replace")
        return done.stdout.decode()

    def dmlchat(self, *arguments, **options):
        return self.run("-m", "main", *arguments, **options)

    def dmlchat_json(self, *arguments, **options):
        return json.loads(self.dmlchat(*arguments, "--json", **options))


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    try:
        archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone whose history has {request.param}")
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "source", filter="data")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=folder / "source", check=True)
    python, site = bare_python(folder / "environment")
    (wheel,) = folder.glob("source/dist/*.whl")
    subprocess.run(
        [uv.find_uv_bin(), "pip", "install", "--offline", "--no-deps", "--python", python, wheel], check=True
    )
    installed = Installed(python, folder)
    assert installed.run("-c", "import engine; print(engine.__file__)").startswith(str(site))
    return installed
