"""A tool server, and a model that calls it."""

import json
import sys
from pathlib import Path

from engine.chats.tools.servers import Server
from tests.support.models import ABLE_TEMPLATE, set_template, write_scripted_checkpoint

COMMAND = (sys.executable, str(Path(__file__).with_name("tool_server.py")))
SERVER = Server(name="kit", command=COMMAND, env={"SECRET": "${env:DMLCHAT_TEST_SECRET}"})


def write_caller(folder, name="add", after_tools="It is five.", *, is_brief=False, **arguments):
    """A model that calls one tool, and then answers. If it `is_brief`, its prompt does not describe the tools."""
    call = json.dumps({"name": name, "arguments": arguments or {"a": 2, "b": 3}})
    reply = f"Let me see.<tool_call>{call}</tool_call>"
    write_scripted_checkpoint(folder, reply, {"~": after_tools}, max_position_embeddings=4096)
    template = ABLE_TEMPLATE.replace("tools | tojson", "tools | length") if is_brief else ABLE_TEMPLATE
    return set_template(folder, template + "{% if messages[-1].role == 'tool' %}~{% endif %}")
