"""Make the embeddings of passages and queries with one of the library's embedding models."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from engine.base.background import off_loop
from engine.base.errors import UserError
from engine.base.progress import Progress, Reporter
from engine.case import Case, Message, ModelRef, Options
from engine.chats.documents.index import Index
from engine.inference.host import ModelHost
from engine.inference.outcome_text import outcome_headline
from engine.models.entries import Model

_BATCH = 16
_IS_E5 = re.compile(r"\be5\b", re.IGNORECASE)  # these were trained with each text marked as a query or a passage


@dataclass(frozen=True)
class Embedder:
    host: ModelHost
    model: Model
    device: str

    async def fill(self, index: Index, report: Reporter) -> None:
        """Give each passage of an index its vector. Each batch is stored at once, so a kill loses no more than one."""
        name = identity_of(self.model)
        missing = await off_loop(index.unembedded, name)
        for done in range(0, len(missing), _BATCH):
            report(Progress("Indexing the passages by their meaning", done, len(missing)))
            if passages := await off_loop(index.passages, missing[done : done + _BATCH]):
                vectors = await self.embed([source.text for source in passages.values()], "passage")
                await off_loop(index.set_vectors, name, dict(zip(passages, vectors, strict=True)))

    async def embed(self, texts: Sequence[str], kind: str) -> list[list[float]]:
        """Return a vector for each text, whose `kind` is "query" or "passage". A failure raises a UserError."""
        mark = f"{kind}: " if _IS_E5.search(f"{self.model.name} {self.model.entry.source}") else ""
        messages, options = [Message("user", mark + text) for text in texts], Options(task="embed", trim=True)
        case = Case(
            model=ModelRef(self.model.name), backend="auto", device=self.device, options=options, messages=messages
        )
        async with self.host.submit(case, is_private=True, is_errand=True) as reply:
            outcome = await reply.outcome
        if len(outcome.embeddings) != len(texts):
            cause = "The model was unloaded" if outcome.status == "ok" else outcome_headline(outcome)
            raise UserError(f"{cause}. To find out why, run: dmlchat report --out report.zip")
        return outcome.embeddings


def identity_of(model: Model) -> str:
    """Return what tells a model's vectors from those of another, also of one that took its name."""
    return " ".join(filter(None, (model.name, model.entry.origin, model.entry.revision, model.entry.fingerprint)))
