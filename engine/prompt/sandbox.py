"""Run a model's chat template, which is a program from outside, within limits of time and size.

Jinja's sandbox keeps a template away from Python, but lets it loop for ever or fill the memory. Here every loop and
call looks at the clock, every new value is weighed, and an operation that multiplies its input is weighed beforehand.
"""

import contextvars
import functools
import itertools
import json
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator, MappingView, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2 import nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

T = TypeVar("T")
TIME_LIMIT_S = 3.0  # of the processor's time, so that a busy computer does not count against a template
SOURCE_LIMIT_CHARACTERS = 200_000
_OWN_CHARACTERS = 2_000_000  # what a template may write, besides some copies of its input
_INPUT_COPIES = 8
_ITEM_CHARACTERS = 8  # what an item of a list counts as, besides its content
_LARGEST_NUMBER_BITS = 4096
_MULTIPLYING = frozenset(
    "batch center expandtabs format format_map indent ljust rjust round slice to_bytes tojson translate zfill".split()  # noqa: SIM905
)
# The cost of these cannot be told from their arguments, and chat templates have no use for them.
_LEFT_OUT = ("pprint", "striptags", "sum", "urlize", "wordwrap")


class LimitError(Exception):
    """The template passed a limit. The message completes the words "The template", and quotes nothing."""


class ChatTemplate:
    """A template with the settings and helpers that transformers gives to chat templates."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._compiled: jinja2.Template | None = None
        self.phrases: list[str] = []  # the strings that the source spells out, known after the first `render`

    def render(self, **variables: object) -> str:
        """Return the template's text. This raises a LimitError, or whatever the template raises."""
        most_characters = _OWN_CHARACTERS + _INPUT_COPIES * _weight(variables, 2**40)
        token = _budget.set(_Budget(time.thread_time() + TIME_LIMIT_S, most_characters))
        try:
            self._compiled = self._compiled or self._compile()  # within the limits, as Jinja works out constants here
            return self._compiled.render(**variables)
        finally:
            _budget.reset(token)

    def _compile(self) -> jinja2.Template:
        if len(self._source) > SOURCE_LIMIT_CHARACTERS:
            raise LimitError(f"is longer than the limit of {SOURCE_LIMIT_CHARACTERS:,} characters")
        environment = _Environment()
        tree = environment.parse(self._source)
        self.phrases = [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
        return environment.from_string(_Metering().visit(tree).set_environment(environment))


@dataclass
class _Budget:
    deadline_s: float
    most_characters: int
    written_characters: int = 0


_budget = contextvars.ContextVar[_Budget]("budget")


def _allow(characters: int = 0) -> None:
    """Raise a LimitError if the time is up, or if a value of this size would be too large."""
    budget = _budget.get()
    if characters > budget.most_characters:
        raise LimitError(f"made more text than the limit of {budget.most_characters:,} characters")
    if time.thread_time() > budget.deadline_s:
        raise LimitError(f"was still running after the limit of {TIME_LIMIT_S:g} seconds")


def _weight(value: object, most: int | None = None) -> int:
    """Return about how many characters a value has when it is written out. Counting stops beyond `most`."""
    most = most or _budget.get().most_characters
    total, waiting = 0, [value]
    while waiting and total <= most:
        each = waiting.pop()
        if isinstance(each, str | bytes | range):
            total += len(each)
        elif isinstance(each, list | tuple | dict | MappingView):
            total += len(each) * _ITEM_CHARACTERS
            waiting += [*each, *each.values()] if isinstance(each, dict) else each  # type: ignore[arg-type]
    return total


def _weighed(value: T) -> T:
    _allow(_weight(value))
    if isinstance(value, int) and value.bit_length() > _LARGEST_NUMBER_BITS:
        raise LimitError("made a number that is too large")
    return _timed(value) if isinstance(value, Generator) else value  # type: ignore[return-value]


def _timed(items: Iterable[T]) -> Iterator[T]:
    characters = 0
    for item in items:
        _allow(characters := characters + _weight(item))
        yield item


def _written(value: T) -> T:
    budget = _budget.get()
    budget.written_characters += _weight(value)
    _allow(budget.written_characters)
    return value


def _allow_operation(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuse a filter or a method whose result could be too large, before any of that result is made."""
    if name == "replace":  # the arguments may be named, so each is taken for the text to look for
        texts = [each.decode("latin-1") if isinstance(each, bytes) else str(each) for each in (subject, *arguments)]
        _allow(max((texts[0].count(old) * len(new) for old, new in itertools.permutations(texts[1:], 2)), default=0))
    elif name == "join":
        _allow(len(subject) * max(map(_weight, arguments), default=0))
    elif name in _MULTIPLYING:
        flat = [item for each in arguments for item in (each.values() if isinstance(each, dict) else [each])]
        sizes = [abs(each) if isinstance(each, int) else _weight(each) for each in flat]
        pieces = _weight(subject) + 1
        if name.startswith("format"):  # each field can be as long as an argument, or as a width that the text gives
            sizes += map(int, re.findall(r"\d{1,20}", str(subject)))
            pieces = len(re.findall("[%{]", str(subject)))
        _allow(pieces * max(sizes, default=0))


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def limited(*arguments: Any, **named: Any) -> Any:
        at = int(hasattr(function, "jinja_pass_arg"))  # Jinja then passes something of its own first
        subject, rest = list(arguments[at]) if name == "join" else arguments[at], arguments[at + 1 :]
        _allow_operation(name, subject, [*rest, *named.values()])
        return _weighed(function(*arguments[:at], subject, *rest, **named))

    return limited


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        extensions = [jinja2.ext.loopcontrols, _Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, finalize=_written)
        filters = {name: function for name, function in self.filters.items() if name not in _LEFT_OUT}
        filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
        self.filters = {name: _limited_filter(name, function) for name, function in filters.items()}
        self.filters |= {"_timed": _timed, "_weighed": _weighed}
        del self.globals["lipsum"]
        self.globals.update(raise_exception=_raise_exception, strftime_now=time.strftime, namespace=_Namespace)

    def concat(self, pieces: Iterable[str]) -> str:
        return "".join(_timed(pieces))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        safe = super().wrap_str_format(value)
        if safe:
            safe.__self__ = value.__self__  # type: ignore[attr-defined]  # so that `call` can weigh it
        return safe

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _allow()
        name, subject = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if isinstance(subject, str | bytes | int):
            if name == "join" and arguments:
                arguments = (list(arguments[0]),)
                _allow_operation(name, arguments[0], [subject])
            else:
                given = [value for key, value in named.items() if key not in ("_loop_vars", "_block_vars")]
                _allow_operation(name, subject, [*arguments, *given])
        return _weighed(super().call(context, function, *arguments, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            _allow(max(_weight(a) * b if isinstance(b, int) else 0 for a, b in ((left, right), (right, left))))
        elif operator == "**" and isinstance(right, int) and right > _LARGEST_NUMBER_BITS:
            raise LimitError("made a number that is too large")
        elif operator == "%" and isinstance(left, str | bytes):
            _allow_operation("format", left, right if isinstance(right, tuple) else [right])
        return _weighed(super().call_binop(context, operator, left, right))


class _Metering(NodeTransformer):
    """Passes each loop, and each expression that Jinja's sandbox has no hook for, through one of our filters."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **named: Any) -> nodes.Node:
        node = super().generic_visit(node, *arguments, **named)
        if isinstance(node, nodes.For):
            node.iter = self._through("_timed", node.iter)
        is_read_tuple = isinstance(node, nodes.Tuple) and node.ctx == "load"
        if isinstance(node, nodes.Expr) and (is_read_tuple or isinstance(node, nodes.Concat | nodes.List | nodes.Dict)):
            return self._through("_weighed", node)
        return node

    def _through(self, name: str, expression: nodes.Node) -> nodes.Filter:
        return nodes.Filter(expression, name, [], [], None, None, lineno=expression.lineno)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its values can change after it was weighed


class _Generation(jinja2.ext.Extension):
    """Accepts the {% generation %} block in templates. It only marks the assistant's text for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
