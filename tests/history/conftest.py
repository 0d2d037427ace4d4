import pytest

from tests.support.chats import stored


@pytest.fixture
def history(home):
    with stored() as opened:
        yield opened
