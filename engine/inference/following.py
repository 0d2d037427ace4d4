"""Follow a worker while it writes a reply: turn its tokens into text and parts, and end the reply where they say."""

from collections.abc import Callable

from engine.case import Candidate, Case, FinishReason, TokenLogprobs
from engine.events import Listener, Progress, ProgressEnded, ReplyGrew
from engine.inference.outcome_builder import OutcomeBuilder
from engine.prompt.reply_parts import PartDelta, ReplyParts
from engine.prompt.stops import StopFilter
from engine.worker import protocol

Part = PartDelta | TokenLogprobs  # a token's log-probabilities come before the text that it completes


class ReplyFollower:
    """Records one reply in `builder`. `finish_early` has the worker end the request with that id."""

    def __init__(
        self,
        builder: OutcomeBuilder,
        case: Case,
        request: protocol.Generate,
        listener: Listener,
        on_part: Callable[[Part], None],
        finish_early: Callable[[int], None],
    ) -> None:
        assert builder.prompt and builder.framing and builder.backend
        self._builder, self._tell, self._on_part, self._finish_early = builder, listener, on_part, finish_early
        self._prompter, self._prompt_tokens = builder.prompt.prompter, len(request.tokens)
        is_continued = case.options.task or (case.messages and case.messages[-1].role == "assistant")
        self._stream = self._prompter.text_stream(after=request.tokens[-1:] if is_continued else [])
        self._stops = StopFilter(case.options.stop)
        builder.parts = self._parts = ReplyParts(
            builder.framing.continues_in_thinking, self._prompter.tool_format, case.options, self._prompt_tokens
        )
        is_chunked = request.chunk_tokens or builder.backend.name == "direct"
        self._tell(_reading(0, self._prompt_tokens if is_chunked else 0))

    def take(self, response: protocol.Response) -> None:
        match response:
            case protocol.Reused(_, tokens):
                self._builder.reused_tokens = tokens
            case protocol.Prefilled(_, done):
                self._tell(_reading(done, self._prompt_tokens))
            case protocol.Token() if not self._is_over:
                self._take_token(response)
                if self._is_over:
                    self._finish_early(response.id)

    def conclude(self, reason: FinishReason) -> None:
        """Take the worker's reason for ending the reply, unless the text had ended it before."""
        self._builder.stop_string = self._stops.reached
        self._builder.finish_reason = "stop_string" if self._stops.reached else "end" if self._is_over else reason

    def flush(self) -> None:
        """Pass on what was held back. A reply that was cut short drops its incomplete last character."""
        is_whole = self._builder.finish_reason == "end"
        if rest := self._stops.push(self._stream.finish() if is_whole else "") + self._stops.finish():
            self._grow(rest)
        for delta in self._parts.advance(self._builder.text, is_growing=False, is_cut=self._is_over or not is_whole):
            self._on_part(delta)

    @property
    def _is_over(self) -> bool:
        return bool(self._stops.reached) or self._parts.is_complete

    def _take_token(self, token: protocol.Token) -> None:
        builder = self._builder
        builder.count_token(token.seconds)
        if token.logprobs:
            own, *top = (Candidate(self._prompter.token_text(each), each, value) for each, value in token.logprobs)
            builder.logprobs.append(TokenLogprobs(own.token, own.id, own.logprob, top))
            self._on_part(builder.logprobs[-1])
        if builder.output_tokens == 1:
            self._tell(ProgressEnded())
        was_thinking = self._parts.is_thinking
        self._grow(self._stops.push(self._stream.push(token.token)))
        if was_thinking or self._parts.is_thinking:
            builder.thinking_tokens = builder.output_tokens

    def _grow(self, text: str) -> None:
        self._builder.text += text
        deltas = self._parts.advance(self._builder.text, is_growing=True)
        self._tell(ReplyGrew(text, self._builder.build()))
        for delta in deltas:
            self._on_part(delta)


def _reading(done: int, total: int) -> Progress:
    return Progress("Reading the prompt", done, total, "tokens", task="prefill")
