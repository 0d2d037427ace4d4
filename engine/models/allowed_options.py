"""Decide which of the options in a model's genai_config.json reach the runtime.

The runtime passes on any option that it is given, and some load a library, write a file or take a memory address. Each
release adds more, so only the options that are known to be harmless are let through.
"""

import re
import tomllib
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import resources
from engine.providers.devices import CPU
from engine.providers.table import PROVIDERS

OPTION_SECTIONS = ("session_options", "run_options")
_LIBRARY_KEYS = ("custom_ops_library", "custom_ops_libraries")
_PROVIDER_PREFIX = re.compile(r"^ep\.\w+\.")  # a session option of this form sets an option of that provider
_SWITCHED_OFF: tuple[object, ...] = (None, False, "", "0", [], {})


@dataclass
class VettedConfig:
    """A configuration with only the allowed options, and what was found in it."""

    config: dict[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)  # the dotted keys of options that were set, but are not allowed
    libraries: list[str] = field(default_factory=list)  # these stay in `config`: see engine.models.consent


def vet(config: dict[str, Any]) -> VettedConfig:
    """Go through the options of every part of a model, at any depth. `config` itself is not changed."""
    vetted = VettedConfig()
    vetted.config = _part(config, (), vetted)
    return vetted


def plain_provider_name(name: str) -> str:
    """Return a provider's name as we spell it. The runtime takes "dml", "DML" and "DmlExecutionProvider" alike."""
    return name.lower().removesuffix("executionprovider")


def _part(value: Any, keys: tuple[str, ...], vetted: VettedConfig) -> Any:
    if isinstance(value, list):
        return [_part(item, keys, vetted) for item in value]
    if not isinstance(value, dict):
        return value
    part = {}
    for key, item in value.items():
        if key not in OPTION_SECTIONS:
            part[key] = _part(item, (*keys, key), vetted)
        elif isinstance(item, dict):
            part[key] = _options(item, (*keys, key), key, vetted)
        else:
            _leave_out((*keys, key), item, vetted)
    return part


def _options(options: dict[str, Any], keys: tuple[str, ...], kind: str, vetted: VettedConfig) -> dict[str, Any]:
    """Return the allowed ones of `options`, whose `kind` is the name of a list in allowed_options.toml."""
    kept: dict[str, Any] = {}
    is_session = keys[-1] == kind == "session_options"
    for key, value in options.items():
        here = (*keys, key)
        if is_session and key in _LIBRARY_KEYS and (names := _library_names(value)):
            kept[key] = value
            vetted.libraries += names
        elif is_session and key == "provider_options" and isinstance(value, list):
            kept[key] = [found for entry in value if (found := _providers(entry, here, vetted))]
        elif key in ("config_entries", "device_filtering_options") and isinstance(value, dict):
            kept[key] = _options(value, here, kind, vetted)
        elif _is_allowed(key, kind) and not isinstance(value, dict | list):
            kept[key] = value
        else:
            _leave_out(here, value, vetted)
    return kept


def _providers(entry: Any, keys: tuple[str, ...], vetted: VettedConfig) -> dict[str, Any]:
    """Return one entry of a list of providers, with the allowed providers and their allowed options.

    To start a provider, the runtime loads its libraries, which it may look for in the model's folder. The decoder can
    name any provider, because the worker replaces it with the chosen one. Other parts can name only ours.
    """
    if not isinstance(entry, dict):
        _leave_out(keys, entry, vetted)
        return {}
    ours, kept = {CPU, *(provider.name for provider in PROVIDERS)}, {}
    is_replaced = keys == ("model", "decoder", "session_options", "provider_options")
    for name, options in entry.items():
        if isinstance(options, dict) and (is_replaced or plain_provider_name(name) in ours):
            kept[name] = _options(options, (*keys, name), "provider_options", vetted)
        else:
            vetted.left_out.append(".".join((*keys, name)))
    return kept


def _library_names(value: object) -> list[str]:
    names: list[Any] = value if isinstance(value, list) else [value]
    return names if all(isinstance(name, str) and name for name in names) else []


def _is_allowed(key: str, kind: str) -> bool:
    if kind == "session_options" and _PROVIDER_PREFIX.match(key):
        return _PROVIDER_PREFIX.sub("", key) in _allowed()["provider_options"]
    return key in _allowed()[kind]


def _leave_out(keys: tuple[str, ...], value: object, vetted: VettedConfig) -> None:
    """Record an option that the runtime will not get, unless it is switched off, which makes it not worth a word."""
    if value not in _SWITCHED_OFF:
        vetted.left_out.append(".".join(keys))


@cache
def _allowed() -> dict[str, set[str]]:
    return {kind: set(keys) for kind, keys in tomllib.loads(resources.read_text("allowed_options.toml")).items()}
