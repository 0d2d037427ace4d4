import shutil

import pytest

from engine.models.convert import convert
from engine.models.library import Library
from engine.models.tiny import write_tiny_checkpoint
from tests.reference.encoders import write_encoder
from tests.support.models import ABLE_TEMPLATE, set_template, write_scripted_checkpoint
from tests.support.server import serving

_CALL = '<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{}"}}}}\n</tool_call>'
SCRIPTS = {
    "greeter": "Hm.</think>Hi 🎉\u2028there. Bye",
    "caller": f"One moment.{_CALL.format('Zürich')}{_CALL.format('Rome')}",
    "muser": f"Or {_CALL.format('Oslo')}?</think>No.",
    "reasoner": 'Hm.</think>{"a": true}',
}
# As Qwen's does, it refuses a system message in any place but the first.
_STRICT = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('System message must be first') }}{% endfor %}"
)


@pytest.fixture(scope="session")
def served_folders(tmp_path_factory, tiny):
    """Models that each give their script, `tiny` that never ends, the same with tools as `able`, and `encoder`."""
    root = tmp_path_factory.mktemp("served")
    for name, script in SCRIPTS.items():
        write_scripted_checkpoint(root / "sources" / name, script, max_position_embeddings=4096)
    write_tiny_checkpoint(root / "sources" / "able", max_position_embeddings=4096)
    for source in (root / "sources").iterdir():
        convert(set_template(source, _STRICT + ABLE_TEMPLATE), root / source.name, "cpu", "fp32")
    convert(write_encoder(root / "sources" / "encoder"), root / "encoder", "cpu", None)
    shutil.rmtree(root / "sources")
    library = Library(root / "library")
    for folder in tiny, *(root / name for name in (*SCRIPTS, "able", "encoder")):
        library.add(folder, None, None, "cpu", lambda _: None)
    return library.root


@pytest.fixture
def library(served_folders, home):
    shutil.copytree(served_folders, home / "models")


@pytest.fixture
async def clients(library, service):
    async with serving(service) as connected:
        yield connected


@pytest.fixture
def cases(service, monkeypatch):
    """The Cases that reach the model that chats."""
    submitted, submit = [], service.host.submit
    monkeypatch.setattr(service.host, "submit", lambda case, **how: submitted.append(case) or submit(case, **how))
    return submitted
