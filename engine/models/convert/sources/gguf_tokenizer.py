"""Make the tokenizer, the chat template and the end tokens of a model from its GGUF file's metadata."""

import array
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from engine.base.files import write_json
from engine.models.convert.config import UnsupportedFeatureError
from engine.models.convert.tensor import MismatchError
from engine.models.gguf.header import Strings, damaged

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # among the types of token
_LONGEST_PIECE = 64
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"{_SUFFIX}|{_LEAD}\p{{L}}+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _rule(words: str, digits: int, letters: str = r"\p{L}", after_signs: str = r"\r\n") -> str:
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[{after_signs}]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(suffix: str) -> str:
    return f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"


# A file holds only the name of the rule that splits a text into words.
_WHOLE_WORDS_FIRST = ("llama-bpe", "llama3", "llama-v3", "lfm2", "tekken", "pixtral")
_RULES = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "lfm2", "dbrx", "smaug-bpe"), (_rule(_WORDS, 3),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_rule(_WORDS, 1),)),
    "qwen35": (_rule(rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+", 1, letters=r"\p{L}\p{M}"),),
    "gpt-4o": (_rule(_cased_words(f"{_SUFFIX}?"), 3, after_signs=r"\r\n/"),),
    **dict.fromkeys(("tekken", "pixtral"), (_rule(_cased_words(""), 1, after_signs=r"\r\n/"),)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (r"\p{N}", _GPT2)),
    **dict.fromkeys(("gpt-2", "granite-docling"), (_GPT2,)),
}
# A file's own end token is often only that of a document. Each of these ends a turn, if the template writes it.
_TURN_ENDS = (
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|end|>",
    "<|end_of_text|>", "<|endoftext|>", "<end_of_utterance>", "<|return|>", "<|call|>",
)  # fmt: skip


class GgufTokenizer:
    """The tokenizer in a GGUF file. Making one only checks the metadata, and `write` builds it."""

    def __init__(self, name: str, metadata: dict[str, Any], fallback_templates: list[str]) -> None:
        self._name = name
        self._keys = keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        self._kind, self._rule = str(keys.get("model", "missing")), str(keys.get("pre", "not named"))
        if self._kind not in ("gpt2", "llama", "gemma4"):
            raise UnsupportedFeatureError(f"its tokenizer is {self._kind}")
        if self._kind == "gpt2" and self._rule not in _RULES:
            raise UnsupportedFeatureError(f"its tokenizer's rule for splitting words is {self._rule}")
        self._tokens, kinds = keys.get("tokens"), keys.get("token_type")
        if not (
            isinstance(self._tokens, Strings) and isinstance(kinds, array.array) and len(kinds) == len(self._tokens)
        ):
            raise MismatchError("its list of tokens is missing, or differs from the list of their types")
        self.size = len(kinds)
        self._named = {role: self._token_id(role) for role in ("bos", "eos", "eot", "eom")}
        self._fallbacks = fallback_templates

    @property
    def start_token(self) -> int:
        return self._named["bos"] or 0

    def write(self, out: Path) -> list[int]:
        """Write the tokenizer's files into a model's folder, and return the tokens that end a reply."""
        tokens = list(self._keys["tokens"])
        vocabulary = {token: number for number, token in reversed(list(enumerate(tokens)))}
        texts = {f"{role}_token": tokens[at] for role in ("bos", "eos") if (at := self._named[role]) is not None}
        adds_start = self._keys.get("add_bos_token", self._kind != "gpt2" or self._rule in _WHOLE_WORDS_FIRST)
        start = texts.get("bos_token") if adds_start else None
        template = self._template(vocabulary)
        if template and start and start not in template and "bos_token" not in template:
            template = "{{ bos_token }}" + template
        ends = [end for end in _TURN_ENDS if end in vocabulary and end in template]
        if "<|return|>" in vocabulary:  # gpt-oss ends its thinking with <|end|>, and goes on
            ends = [end for end in ("<|return|>", "<|call|>") if end in vocabulary]
        try:
            tokenizer = self._build(tokens, vocabulary, start)
        except Exception as error:  # the library raises nothing narrower
            raise damaged(self._name, "its tokenizer does not fit its vocabulary") from error
        (out / "tokenizer.json").write_bytes(tokenizer.to_str().encode())
        write_json(out / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **texts})
        if template:
            (out / "chat_template.jinja").write_bytes(template.encode())
        named = (self._named[role] for role in ("eos", "eot", "eom"))
        return list(dict.fromkeys([*(at for at in named if at is not None), *(vocabulary[end] for end in ends)]))

    def _token_id(self, role: str) -> int | None:
        number = self._keys.get(f"{role}_token_id")
        return number if type(number) is int and 0 <= number < self.size else None

    def _template(self, vocabulary: dict[str, int]) -> str:
        """Return the file's chat template, or else the first fallback that uses one of the model's special tokens.

        Ollama's files often have none, because Ollama keeps its templates apart, in another language.
        """
        if isinstance(own := self._keys.get("tokenizer.chat_template"), str) and own:
            return own
        marks = [token for token in vocabulary if len(token) > 5 and token[0] in "<[" and token[-1] in ">]"]
        return next((each for each in self._fallbacks if any(mark in each for mark in marks)), "")

    def _build(self, tokens: list[str], vocabulary: dict[str, int], start: str | None) -> Any:
        merges = [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in self._keys.get("merges", [])]
        if self._kind == "gpt2":
            tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=self._rule in _WHOLE_WORDS_FIRST))
            splits = [pre_tokenizers.Split(Regex(rule), "isolated") for rule in _RULES[self._rule]]
            as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
            tokenizer.decoder = decoders.ByteLevel()
        else:
            merges = merges or _merges_by_score(vocabulary, self._keys["scores"])
            tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
            count = int(bool(self._keys.get("add_space_prefix", self._kind == "llama")))
            spaces: list[Any] = [*[normalizers.Prepend("▁")] * count, normalizers.Replace(" ", "▁")]
            steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", count)]
            tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(spaces), decoders.Sequence(steps)
        added = zip(tokens, self._keys["token_type"], strict=True)
        tokenizer.add_tokens(
            [
                AddedToken(token, special=kind != _USER_DEFINED or token in _TURN_ENDS, normalized=False)
                for token, kind in added
                if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token
            ]
        )
        if start:  # for a model without a template
            first = {"id": "start", "ids": [vocabulary[start]], "tokens": [start]}
            tokenizer.post_processor = processors.TemplateProcessing("start $A", special_tokens=[first])
        return tokenizer


def _merges_by_score(vocabulary: dict[str, int], scores: Any) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the token with the best score."""
    return [
        (token[:at], token[at:])
        for token in sorted(vocabulary, key=lambda token: (-scores[vocabulary[token]], vocabulary[token]))
        for at in range(1, len(token) if len(token) <= _LONGEST_PIECE else 0)
        if token[:at] in vocabulary and token[at:] in vocabulary
    ]
