import dataclasses
import io
import typing

from hypothesis import given
from hypothesis import strategies as st

from engine.worker import protocol

_TEXT = st.text(st.characters(), max_size=12) | st.sampled_from(["\n", "\r\n", "\u2028", "\udc80", '{"type":"Hello"}'])
_FLOATS = st.floats(allow_nan=False)
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | _FLOATS | _TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3),
    max_leaves=5,
)


def values_of(kind):
    parts = typing.get_args(kind)
    if typing.get_origin(kind) is typing.Literal:
        return st.sampled_from(parts)
    if typing.get_origin(kind) is list:
        return st.lists(values_of(parts[0]), max_size=4)
    if typing.get_origin(kind) is dict:
        return st.dictionaries(*map(values_of, parts), max_size=3)
    if parts:
        return st.one_of(*map(values_of, parts))
    if dataclasses.is_dataclass(kind):
        return st.builds(kind, **{field.name: values_of(field.type) for field in dataclasses.fields(kind)})
    return (
        {str: _TEXT, float: _FLOATS, typing.Any: _JSON}[kind]
        if kind in (str, float, typing.Any)
        else st.from_type(kind)
    )


MESSAGES = values_of(protocol.Request | protocol.Response)


@given(st.lists(MESSAGES, max_size=2))
def test_messages_cross_a_pipe_unchanged_one_to_a_line(messages):
    pipe = io.BytesIO(b"".join(map(protocol.encode, messages)))

    assert [protocol.decode(line) for line in pipe] == messages


@given(st.text('File ab:,"{}', max_size=20), MESSAGES)
def test_a_message_is_found_after_the_unfinished_line_of_a_crash(noise, message):
    assert protocol.split(noise.encode() + protocol.encode(message)) == (noise.encode(), message)


@given(MESSAGES, st.data())
def test_a_message_that_a_kill_cut_short_is_never_taken_for_another(message, data):
    line = protocol.encode(message)

    assert protocol.split(line[: data.draw(st.integers(0, len(line) - 2))])[1] is None
