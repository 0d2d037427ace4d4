"""The `dmlchat collections` commands, which keep folders of documents indexed, and search them."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import click

from engine import chats
from engine.base import Reporter, UsageError
from ui.cli.output import device_option, fields_of, json_option, list_by_default, print_json, print_table, warn, write
from ui.cli.running import with_service

if TYPE_CHECKING:
    from engine.service import Service


@click.group("collections", invoke_without_command=True)
@json_option
@click.pass_context
def collections_group(context: click.Context, as_json: bool) -> None:
    """Keep folders of documents indexed, for 'dmlchat ask --collection'."""
    list_by_default(context, list_collections, as_json)


@collections_group.command()
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--name", help="Default: the folder's own name.")
@device_option
@json_option
def add(folder: Path, name: str | None, device: str, as_json: bool) -> None:
    """Index the documents in FOLDER. Run it again to resume, or to index what has changed."""

    async def work(service: Service, report: Reporter) -> tuple[chats.Summary, list[str], list[chats.Summary]]:
        service.devices.resolve(device)
        collection = await service.finder.add(folder, name)
        notices = await service.finder.update(collection, device, report) + _about_embeddings(service)
        return await service.finder.summary(collection), notices, await _summaries(service)

    added, notices, summaries = with_service(work)
    if as_json:
        print_json(fields_of(added) | {"notices": notices, "collections": summaries})
        return
    for notice in *(file.reason for file in added.unread), *notices:
        warn(f"Note: {notice}")
    write(f"{added.name}: {added.in_words()}.\n")


@collections_group.command("list")
@json_option
def list_collections(as_json: bool) -> None:
    """List the collections as they were last indexed, and the files that could not be read."""
    summaries = with_service(lambda service, _: _summaries(service))
    if as_json:
        print_json({"collections": summaries})
    elif summaries:
        print_table(["Name", "Holds", "Folder"], [(each.name, each.in_words(), each.folder) for each in summaries])
        write("".join(f"{each.name}: {file.reason}\n" for each in summaries for file in each.unread))
    else:
        warn("There are no collections yet. Make one with: dmlchat collections add FOLDER")


@collections_group.command()
@click.argument("name")
@json_option
def remove(name: str, as_json: bool) -> None:
    """Forget a collection and delete its index. Its folder stays as it is."""

    async def work(service: Service, _: Reporter) -> list[chats.Summary]:
        await service.finder.remove(service.finder.collections.find(name))
        return await _summaries(service)

    summaries = with_service(work)
    if as_json:
        print_json({"name": name, "collections": summaries})
    else:
        write(f"Removed the collection {name}.\n")


@collections_group.command(context_settings={"ignore_unknown_options": True})
@click.argument("name")
@click.argument("text")
@click.option("--limit", type=click.IntRange(1, 50), default=10, help="Show at most this many passages. Default: 10.")
@device_option
@json_option
def search(name: str, text: str, limit: int, device: str, as_json: bool) -> None:
    """Show the passages of a collection that suit TEXT best. What has changed in its folder is indexed first."""

    async def work(service: Service, report: Reporter) -> tuple[list[chats.Source], list[str]]:
        service.devices.resolve(device)
        query, collection = text.encode(errors="replace").decode(), service.finder.collections.find(name)
        return await service.finder.find(query, [collection], [], device, report, limit)

    if not text.strip():
        raise UsageError("The search is empty. Give a question, or some words.")
    passages, notices = with_service(work)
    if as_json:
        print_json({"passages": passages, "notices": notices})
        return
    for notice in notices if passages else [*notices, "No passage matches the search."]:
        warn(f"Note: {notice}")
    for each in passages:
        write(f"{each.path}{f', page {each.page}' if each.page else ''}\n{textwrap.indent(each.text, '  ')}\n\n")


async def _summaries(service: Service) -> list[chats.Summary]:
    return [await service.finder.summary(each) for each in service.finder.collections.all()]


def _about_embeddings(service: Service) -> list[str]:
    if any(model.entry.is_encoder for model in service.library.models()):
        return []
    return [f"It is searched by its words. To search by meaning too: dmlchat models pull {chats.SUGGESTED_EMBEDDER}"]
