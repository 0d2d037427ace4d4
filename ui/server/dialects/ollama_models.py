"""The routes of Ollama's API that describe the server and its models."""

import datetime
import hashlib

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import engine
from engine import models
from engine.base import off_loop
from ui.server.answering import gateway_of, json_response, read_body
from ui.server.offers import Details, Offer
from ui.server.writer import Json

# Editors compare this with the release of Ollama that brought a feature, so it names the one whose API we follow.
API_VERSION = "0.33.3"


class _ShowRequest(msgspec.Struct):
    model: str | None = None
    name: str | None = None  # its earlier name


async def _version(_: Request) -> Response:
    return json_response({"version": API_VERSION, "dmlchat": engine.__version__})


async def _tags(request: Request) -> Response:
    def entry(details: Details) -> Json:
        name, origin = details.offer.name, details.offer.model.entry
        digest = hashlib.sha256(repr((name, origin.revision, origin.fingerprint, origin.precision)).encode())
        return {"name": name, "model": name, "size": details.size_bytes, "digest": digest.hexdigest()} | _facts(details)

    return json_response({"models": [entry(details) for details in await gateway_of(request).listing()]})


async def _show(request: Request) -> Response:
    body, gateway = await read_body(request, _ShowRequest), gateway_of(request)
    details = await gateway.details(offer := await gateway.find(body.model or body.name))
    family, width, template = await off_loop(_read, offer)
    facts = {
        "general.architecture": family,
        "general.basename": offer.name,
        f"{family}.context_length": details.context,
    }
    abilities = [each for each in details.abilities if each != "embeddings"]
    shown = {
        "template": template,
        "modelfile": "",
        "parameters": f"num_ctx {details.context}",
        "model_info": facts | ({f"{family}.embedding_length": width} if width else {}),
        "capabilities": ["embedding"] if offer.embeds else ["completion", *abilities],
    }
    return json_response(shown | _facts(details, family))


def _read(offer: Offer) -> tuple[str, int | None, str]:
    """Return a model's type, the width of its embeddings if it makes any, and its chat template."""
    folder = models.open_folder(offer.model.path)
    encoding = folder.traits.encoding
    family = "bert" if encoding else folder.config.model.type
    return family, encoding.width if encoding else None, models.read_template(folder.path) or ""


def _facts(details: Details, family: str = "") -> Json:
    entry = details.offer.model.entry
    kind = {"parent_model": "", "format": "onnx", "family": family, "families": [family] if family else []}
    return {
        "modified_at": datetime.datetime.fromtimestamp(int(details.created_at), datetime.UTC),
        "details": kind | {"parameter_size": "", "quantization_level": entry.precision or entry.quantisation or ""},
    }


ROUTES = [Route("/api/version", _version), Route("/api/tags", _tags), Route("/api/show", _show, methods=["POST"])]
