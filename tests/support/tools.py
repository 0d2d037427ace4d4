"""A tool server, and a model that calls it."""

import json
import sys
from pathlib import Path

from engine.chats.tools.servers import Server
from tests.support.models import ABLE_TEMPLATE, set_template, write_scripted_checkpoint

COMMAND = (sys.executable, str(Path(__file__).with_name("tool_server.py")))
SERVER = Server(name="kit", command=COMMAND, env={"SECRET": "${env:DMLCHAT_TEST_SECRET}"})


def write_caller(folder, name="add", after_tools="It is five.", **arguments):
    """A model that calls one tool, and then answers."""
    call = json.dumps({"name": name, "arguments": arguments or {"a": 2, "b": 3}})
    reply = f"Let me see.<tool_call>{call}</tool_call>"
    write_scripted_checkpoint(folder, reply, {"~": after_tools}, max_position_embeddings=4096)
    return set_template(folder, ABLE_TEMPLATE + "{% if messages[-1].role == 'tool' %}~{% endif %}")
