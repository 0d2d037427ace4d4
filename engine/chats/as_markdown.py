"""Write a chat as Markdown in which every text stays in its own place.

A text is never altered. One that could act on a viewer or on the rest of the document goes in a code block.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from engine.base.markdown import fenced, plain_line
from engine.chats import turn_text
from engine.chats.branches import Tree
from engine.chats.records import Chat
from engine.prompt.thinking import split_thinking

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

_DEEPEST = 16  # markdown-it stops reading at 20 levels of quotes and lists, where other viewers go on
_SPEAKERS = ("you", "assistant", "system", "user")
# Without one of these, a reply has no HTML, link, image, heading or fence.
_MAY_ACT = re.compile(r"[<\[#\r]|```|~~~|[=-][ \t]*$", re.MULTILINE)
_IS_MARKUP = re.compile(r"[\r\n\\`*_~\[<|&$]|^[\s#>+=-]|^\d+[.)]")
_RUNS_CODE = re.compile(r"\s*(javascript|vbscript|data|file):", re.IGNORECASE)


def chat_as_markdown(chat: Chat) -> str:
    """Return the branch of a chat that is shown."""
    return "\n\n".join(_blocks(chat)) + "\n"


def _blocks(chat: Chat) -> Iterator[str]:
    yield f"# {plain_line(chat.title)}"
    yield turn_text.local_time(chat.created)
    system = ""
    for turn in Tree(chat).shown:
        if turn.request.system != system and (system := turn.request.system):
            yield from ("## System prompt", _typed(system))
        yield "## You"
        for file in turn.attachments:
            yield f"Attached: {plain_line(file.name)}"
            yield fenced(file.text) if file.image is None else "*The image is only in the JSON export.*"
        if turn.prompt:
            yield _typed(turn.prompt)
        yield "## Assistant"
        for each in turn.rounds:
            yield from _said(each.said, False)
            for call in each.calls:
                yield from (
                    f"Tool call: {plain_line(turn_text.call_title(call))}",
                    fenced(turn_text.call_arguments(call)),
                )
                yield from ("Result:", fenced(call.result))
        yield from _said(turn.reply, turn.began_in_thinking)
        if labels := dict.fromkeys(source.label for source in turn.sources):
            yield f"Sources: {plain_line('; '.join(labels))}"
        yield f"*{plain_line(' · '.join(turn_text.turn_summary(turn)))}*"


def _said(reply: str, began_in_thinking: bool | None) -> Iterator[str]:
    thinking, answer, _ = split_thinking(reply, began_in_thinking)
    if thinking:
        yield from ("Thinking:", fenced(thinking))
    if answer.strip():
        yield _contained(answer.rstrip())


def _typed(text: str) -> str:
    """Return a user's text as Markdown. If Markdown would change how it looks, it goes in a code block."""
    return fenced(text) if _IS_MARKUP.search(text) else text


def _contained(reply: str) -> str:
    """Return a reply as it is, with an open code block closed, or else inside a code block."""
    if not _MAY_ACT.search(reply):
        return reply
    last = _parser(tables=False).parse(f"{reply}\n\nend")[-1]
    closed = f"{reply}\n{last.markup}" if last.type == "fence" else reply
    # A table can cut a code span in two, so viewers with and without tables see different things.
    is_harmless = _is_harmless(closed, tables=False) and ("|" not in reply or _is_harmless(closed, tables=True))
    return closed if is_harmless else fenced(reply)


def _is_harmless(reply: str, *, tables: bool) -> bool:
    found: dict[str, Any] = {}
    blocks = _parser(tables=tables).parse(f"{reply}\n\nend", found)
    if found.get("references"):  # a definition is not shown, and makes links and images of other replies' text
        return False
    for block, following in itertools.pairwise(blocks):
        if block.level > _DEEPEST or block.type == "html_block" or any(map(_acts, block.children or ())):
            return False
        if block.type == "inline" and re.search(r"^\[\^[^]\n]*\]:", block.content, re.MULTILINE):  # a footnote's
            return False
        if block.type == "heading_open" and (block.tag == "h1" or _names_a_speaker(following)):
            return False
    return blocks[-1].type == "paragraph_close" and blocks[-1].level == 0


def _acts(token: "Token") -> bool:
    """Return whether a piece of a paragraph is HTML, an image or the start of one, or a link that can run code."""
    if token.type == "link_open":
        return bool(_RUNS_CODE.match(str(token.attrGet("href"))))
    return token.type in ("html_inline", "image") or (token.type == "text" and "![" in token.content)


def _names_a_speaker(heading: "Token") -> bool:
    """Return whether a heading starts like one that begins a turn, also if some of its letters only look the same."""
    shown = "".join(child.content or " " * child.type.endswith("break") for child in heading.children or ())
    visible = "".join(c for c in unicodedata.normalize("NFKD", shown) if unicodedata.category(c) not in ("Mn", "Cf"))
    word = next(iter(re.findall(r"[^\W\d_]+", visible.casefold())), "")
    looks_like = re.sub("[\u0250-\u058f\u1d00-\u1dbf]", ".", word)  # such as Greek and Cyrillic letters
    return bool(looks_like.strip(".")) and any(re.fullmatch(looks_like, speaker) for speaker in _SPEAKERS)


@functools.cache
def _parser(*, tables: bool) -> "MarkdownIt":
    from markdown_it import MarkdownIt  # slow to import, and a JSON export does without it

    class Trusting(MarkdownIt):
        def validateLink(self, url: str) -> bool:
            """Accept every address as a link, as some viewers do."""
            return True

    return Trusting("commonmark").enable(["table"] if tables else [])
