"""Search the hub for GGUF models, and judge each file by its header."""

import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import msgspec
from msgspec.structs import replace

from engine.base.errors import UsageError, UserError
from engine.base.progress import Progress, Reporter
from engine.models import remote_gguf
from engine.models.abilities import Ability, abilities
from engine.models.convert import plan_conversion
from engine.models.gguf.files import precision_for
from engine.models.hub import Hub, HubError, Repository, parse_address
from engine.models.names import DEFAULT_CONTEXT

LONGEST_QUERY = 200
_MOST_FILES, _THREADS = 64, 6


class Hit(msgspec.Struct, frozen=True):
    """A repository that a search found."""

    address: str
    downloads: int | None = None  # in the last month


class FileVerdict(msgspec.Struct, frozen=True, kw_only=True):
    """One quantisation of a model, which may be split into several files, as it applies to one device."""

    name: str
    address: str  # for `models pull`
    quantisation: str | None
    bytes: int
    runs: bool | None = False  # None if its header could not be fetched
    fits: bool | None = None  # None if it does not run, or the device's budget is not known
    needs_bytes: int | None = None
    abilities: list[Ability] = []
    why_not: str | None = None


class _Listed(msgspec.Struct):
    id: str
    downloads: int | None = None


def search_hub(text: str, limit: int, report: Reporter) -> list[Hit]:
    """Return the repositories with GGUF files whose names match, the most downloaded first. An address finds itself."""
    if not 0 < len(text := text.strip()) <= LONGEST_QUERY:
        raise UsageError(f"Give a model's name to search for, in at most {LONGEST_QUERY} characters.")
    if re.match(r"(https?://|huggingface\.co/|hf\.co/)", text):
        return [Hit(parse_address(text).repository)]
    hub = Hub("The search", report)
    report(Progress("Searching Hugging Face"))
    query = urlencode({"search": text, "filter": "gguf", "sort": "downloads", "limit": limit}, errors="replace")
    with hub.explained():
        listed = msgspec.json.decode(hub.first_get(f"{hub.endpoint}/api/models?{query}").content, type=list[_Listed])
    return [Hit(each.id, each.downloads) for each in listed if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", each.id)][:limit]


def judge_files(
    address: str, provider: str, context: int | None, budget_bytes: int | None, report: Reporter
) -> list[FileVerdict]:
    """Say of each GGUF model in a repository whether it runs on a provider and fits, the smallest first."""
    repository = Repository(parse_address(address), report)
    models, reader = remote_gguf.models_in(repository)[:_MOST_FILES], remote_gguf.HeaderReader(repository)

    def judge(model: remote_gguf.RemoteModel) -> FileVerdict:
        report(Progress(f"Reading the headers in {repository.address.repository}"))
        verdict = FileVerdict(
            name=str(model.path),
            address=f"{repository.address.repository}/{model.path}",
            quantisation=model.quantisation,
            bytes=sum(part.size for part in model.parts),
        )
        try:
            opened = reader.open(model)
            conversion = plan_conversion(source := opened.source, provider, precision_for(opened.headers, None))
        except UserError as error:
            return replace(verdict, runs=None if isinstance(error, HubError) else False, why_not=str(error))
        needs = conversion.estimate(context or DEFAULT_CONTEXT).total_bytes
        template = opened.headers[0].metadata.get("tokenizer.chat_template")
        return replace(
            verdict,
            runs=True,
            fits=needs <= budget_bytes if budget_bytes else None,
            needs_bytes=needs,
            abilities=abilities(str(template or ""), sees=source.vision is not None, embeds=source.is_embedder),
        )

    verdicts = [judge(model) for model in models[-1:]]  # by itself, so that the others need not fetch the vocabulary
    if verdicts and verdicts[0].runs is None:  # the repository is gated, or the hub is gone
        raise UserError(verdicts[0].why_not)
    with ThreadPoolExecutor(_THREADS) as pool:
        return [*pool.map(judge, models[:-1]), *verdicts]
