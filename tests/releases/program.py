"""A program written for the first release. It prints what it finds, under whichever release it is run with."""

import asyncio
import dataclasses
import inspect
import json
import sys
from pathlib import Path

import click
import msgspec

import engine.case
import engine.events
from engine.case import Case, Message, ModelRef, Options
from engine.errors import UserError
from engine.service import Service
from ui.cli import cli


def flags(command, path):
    yield path
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from (f"{path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")


def members(kind):
    """Yield a class's methods with their parameters, and its fields."""
    for name, member in vars(kind).items():
        if inspect.isfunction(member) and (not name.startswith("_") or (kind is Service and name == "__init__")):
            yield f"{kind.__name__}.{name} {'async' if inspect.iscoroutinefunction(member) else 'plain'}"
            for place, each in enumerate(inspect.signature(member).parameters.values()):
                default = "" if callable(each.default) and each.default is not each.empty else repr(each.default)
                position = "*" if each.kind == each.KEYWORD_ONLY else place
                yield f"{kind.__name__}.{name}({position}: {each.name}={default})"
        elif isinstance(member, property):
            yield f"{kind.__name__}.{name}"
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    yield from (f"{kind.__name__}.{name}" for name in (*fields, *getattr(kind, "__struct_fields__", ())))


def surface():
    yield from flags(cli, "dmlchat")
    yield from members(Service)
    for module in engine.case, engine.events:
        for name, value in vars(module).items():
            owner = getattr(value, "__module__", module.__name__)
            if not name.startswith("_") and not inspect.ismodule(value) and not owner.startswith(("pathlib", "datac")):
                if owner in (module.__name__, "engine.base.progress") or name.isupper():
                    yield f"{module.__name__}.{name}"
                if inspect.isclass(value) and owner.startswith("engine"):
                    yield from members(value)


async def chat(checkpoint):
    events, ignore = [], lambda _: None

    def listener(event):
        events.append(type(event).__name__)
        if isinstance(event, engine.events.ReplyGrew) and event.outcome.output_tokens == 12:
            service.runner.stop()

    async with Service(listener) as service:
        name = (await service.add(Path(checkpoint), "cpu", ignore, precision="fp32")).name
        case = Case(device="cpu", model=ModelRef(name), messages=[Message("user", "Hello")])
        short = await service.ask(msgspec.structs.replace(case, options=Options(max_tokens=5, seed=1)))
        heard = [kind for kind in events if kind != "Logged"]
        stopped = await service.ask(msgspec.structs.replace(case, options=Options(context=100_000)))
        try:
            refusal = await service.ask(Case(model=ModelRef("missing"), messages=case.messages))
        except UserError as error:
            refusal = type(error).__name__
        last = service.run_to_report()
    short.notices = ["programs may change an Outcome"]
    return [heard, short.text, short.finish_reason, stopped.finish_reason, refusal, last.guarded, last.outcome.status]


if __name__ == "__main__":
    print(json.dumps({"surface": list(surface()), "chat": asyncio.run(chat(sys.argv[1]))}))
