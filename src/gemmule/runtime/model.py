"""A loaded model."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from gemmule.chat.detokenizer import TextDecoder
from gemmule.chat.format import PromptEncoder
from gemmule.chat.image_format import ImageFormat
from gemmule.chat.messages import Messages, image_list, parse_messages
from gemmule.chat.reply import Reply
from gemmule.chat.schemas import plain_schema
from gemmule.chat.tools import Toolbox, parse_tools
from gemmule.checkpoints.checkpoint import Checkpoint
from gemmule.checkpoints.sources import PathLike, as_path
from gemmule.core.errors import OptionError, OutOfMemoryError, PromptError, StateError, UnsupportedError
from gemmule.core.machine import available_memory
from gemmule.core.notices import notices
from gemmule.core.options.sampling import SamplingOptions
from gemmule.core.sampling import Sampling
from gemmule.core.step import EMBEDDED
from gemmule.engine.engine import Engine
from gemmule.engine.request import Input
from gemmule.families.gemma4.reply import MarkedReply
from gemmule.runtime.conversation import Conversation
from gemmule.runtime.detection import GEOMETRY_SAMPLING, Detections, load_mask_decoder, read_detections, task_prompt
from gemmule.runtime.images import ImageEncoder, ImageFeatures
from gemmule.runtime.inputs import InputReader, Prompt, token_list
from gemmule.runtime.requests import Generation, Scoring
from gemmule.runtime.results import Completion, Status
from gemmule.runtime.stream import Stream
from gemmule.tokenizer.base import TextSetup

if TYPE_CHECKING:
    from gemmule.chat.grammar import Grammars

LARGE_RESULT_BYTES = 1 << 28


class Model:
    """Made by `gemmule.load`. Any number of threads may call it at once; their requests are batched."""

    def __init__(self, name: str, checkpoint: Checkpoint, text: TextSetup, engine: Engine, context: int) -> None:
        spec, setup = checkpoint.spec, checkpoint.images
        self.name = name
        self.family = checkpoint.name
        self.context = context
        self.vocabulary_size = spec.vocabulary_size
        self.takes_images = spec.vision is not None
        self.tuned = checkpoint.tuned  # None: neither the files nor the caller said
        self._tuned_is_guess = (checkpoint.tuned_is_guess or self.tuned is None) and spec.two_way != "prefix"
        self._text, self._engine = text, engine

        cure = "name its mmproj file with --mmproj (mmproj= in Python)" if checkpoint.format == "gguf" else "use that"
        no_encoder = f"{name} has no image encoder, so it takes text only. If it has a vision version, {cure}."
        if checkpoint.vision_fault:
            no_encoder = f"{name} takes text only, since its image encoder cannot be used. {checkpoint.vision_fault}"
        layout = ImageFormat(setup, spec.vision.tokens, text.tokenizer, name) if setup and spec.vision else None
        encoder = PromptEncoder(text, checkpoint.family.name, name, layout)
        images = ImageEncoder(engine, spec, setup, no_encoder)
        self._reader = InputReader(
            encoder, images, layout.slot_token if layout else None, spec, context, name, text.system
        )
        self._hidden_tokens = frozenset(encoder.control_tokens.values()) | text.end_tokens
        self.can_think = bool(encoder.marks)
        self.capabilities = checkpoint.capabilities if self.can_think else checkpoint.capabilities - {"thinking"}
        self._mask_decoder = lru_cache(maxsize=1)(load_mask_decoder)

    def tokenize(self, text: str) -> list[int]:
        """As a raw prompt: with BOS where the model has one."""
        if not isinstance(text, str):
            raise PromptError(f"tokenize takes a string, not {type(text).__name__}.")
        return self._reader.encoder.plain(text)

    def tokenize_chat(
        self,
        messages: Messages,
        *,
        images: Sequence[Any] = (),
        tools: Sequence[Any] | None = None,
        thinking: bool | None = None,
        image_tokens: int | None = None,
    ) -> list[int]:
        """The ids that `chat` would read, image slots included."""
        turns = parse_messages(messages, image_list(images))
        tokens, _ = self._reader.within(image_tokens).chat_tokens(turns, parse_tools(tools, None, None), thinking)
        return [self._reader.slot_id if token == EMBEDDED else token for token in tokens]

    def token_bytes(self, token: int, *, control_tokens: bool = False) -> bytes:
        """A token's UTF-8, which may be part of a character. Control tokens have none unless asked for."""
        tokenizer = self._text.tokenizer
        (token,) = token_list([token], max(self.vocabulary_size, tokenizer.size))
        return b"" if token in self._hidden_tokens and not control_tokens else tokenizer.token_bytes(token)

    def detokenize(self, ids: Iterable[int], *, control_tokens: bool = False) -> str:
        """Control tokens are left out unless asked for."""
        tokenizer = self._text.tokenizer
        tokens = token_list(ids, max(self.vocabulary_size, tokenizer.size))
        decoder = TextDecoder(tokenizer, frozenset() if control_tokens else self._hidden_tokens, starts_text=True)
        return "".join(map(decoder.add, tokens)) + decoder.finish()

    def logits(
        self,
        prompt: Prompt,
        *,
        images: Sequence[Any] = (),
        positions: Iterable[int] | None = None,
        prefix_length: int | None = None,
        image_tokens: int | None = None,
    ) -> NDArray[np.float32]:
        """[positions, vocabulary]: every position, or those picked, in order. Negative ones count from the end."""
        return self._score(self._reader.within(image_tokens).raw(prompt, images, prefix_length), positions)

    def generate(
        self,
        prompt: Prompt,
        *,
        images: Sequence[Any] = (),
        image_tokens: int | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Completion:
        """Continue a prompt, with no chat template."""
        return self.stream(prompt, images=images, image_tokens=image_tokens, **sampling).result()

    def stream(
        self,
        prompt: Prompt,
        *,
        images: Sequence[Any] = (),
        image_tokens: int | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Stream:
        options, read = self._sampling(sampling), self._reader.within(image_tokens).raw(prompt, images)
        return self._start([self._generation(read, options, is_reply=False)])[0]

    def chat(
        self,
        messages: Messages,
        *,
        images: Sequence[Any] = (),
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        thinking: bool | None = None,
        image_tokens: int | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Completion:
        """Answer OpenAI-style messages, or one string. `images` go with the last user message."""
        return self.stream_chat(
            messages,
            images=images,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            thinking=thinking,
            image_tokens=image_tokens,
            **sampling,
        ).result()

    def stream_chat(
        self,
        messages: Messages,
        *,
        images: Sequence[Any] = (),
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        thinking: bool | None = None,
        image_tokens: int | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Stream:
        options, toolbox = self._sampling(sampling), parse_tools(tools, tool_choice, parallel_tool_calls)
        prompt = self._reader.within(image_tokens).chat(parse_messages(messages, image_list(images)), toolbox, thinking)
        return self._start([self._generation(prompt, options, is_reply=True, toolbox=toolbox, thinking=thinking)])[0]

    def encode_image(self, image: Any, *, image_tokens: int | None = None) -> ImageFeatures:
        images = self._reader.images.within(image_tokens)
        return images.encode(images.open([image])[0])

    def embed(self, prompt: Prompt, *, images: Sequence[Any] = ()) -> NDArray[np.float32]:
        """A raw prompt as the embeddings that enter the decoder, which are a prompt themselves."""
        self._reader.require_embeddings()
        read = self._reader.raw(prompt, images)
        embeddings = self._engine.backend().embed(read.tokens)
        if read.embeddings is not None:
            embeddings[np.equal(read.tokens, EMBEDDED)] = read.embeddings
        return embeddings

    def detect(self, image: Any, labels: str | Sequence[str], **sampling: Unpack[SamplingOptions]) -> Detections:
        """PaliGemma's boxes around the things named."""
        return read_detections(*self._locate(task_prompt("detect", labels), image, sampling), masks=None)

    def segment(
        self,
        image: Any,
        labels: str | Sequence[str],
        *,
        mask_decoder: PathLike | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Detections:
        """Boxes with masks. `mask_decoder` is the path of vae-oid.npz, which is otherwise fetched on first use."""
        prompt = task_prompt("segment", labels)
        self._require_paligemma()
        masks = self._mask_decoder(None if mask_decoder is None else as_path(mask_decoder, "mask_decoder"))
        return read_detections(*self._locate(prompt, image, sampling), masks)

    def conversation(self, system: str | None = None) -> Conversation:
        return Conversation(self, system)

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        images: Sequence[Sequence[Any]] | None = None,
        image_tokens: int | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> list[Completion]:
        """Batched, in order. An item that fails has finish_reason "error", and costs no other."""
        if isinstance(prompts, str | bytes) or not isinstance(prompts, Iterable):
            raise PromptError(f"generate_many takes a list of prompts, not a {type(prompts).__name__}.")
        prompts, options, reader = list(prompts), self._sampling(sampling), self._reader.within(image_tokens)
        if images is not None and len(images) != len(prompts):
            raise OptionError(f"images has {len(images)} items for {len(prompts)} prompts. Give one for each.")
        results: dict[int, Completion] = {}
        requests: dict[int, Generation] = {}
        for index, prompt in enumerate(prompts):
            try:
                read = reader.raw(prompt, () if images is None else images[index])
                requests[index] = self._generation(read, options, is_reply=False)
            except Exception as error:
                results[index] = Completion(finish_reason="error", error=str(error))
        streams = self._start(list(requests.values()))
        try:
            for index, stream in zip(requests, streams, strict=True):
                try:
                    results[index] = stream.result()
                except StateError:
                    raise
                except Exception as error:
                    results[index] = Completion(finish_reason="error", error=str(error) or type(error).__name__)
        finally:
            for stream in streams:
                stream.cancel()
        return [results[index] for index in range(len(prompts))]

    def status(self) -> Status:
        scheduler = self._engine.scheduler
        pools = scheduler.cache.pools
        return Status(
            running=len(scheduler.running),
            waiting=self._engine.waiting,
            preemptions=scheduler.preemptions,
            guessed_tokens=self._engine.speculator.guessed,
            confirmed_tokens=self._engine.speculator.confirmed,
            pages=sum(pool.live + pool.available for pool in pools),
            used_pages=sum(pool.live for pool in pools),
            reusable_pages=sum(pool.idle for pool in pools),
        )

    def close(self) -> None:
        """Free the weights and the cache. Unfinished requests fail."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gemmule.Model {self.name}: {self.family}, context {self.context}>"

    def _require_paligemma(self) -> None:
        if not self._reader.encoder.is_paligemma:
            raise UnsupportedError(
                f"{self.name} is not PaliGemma, so it gives no boxes or masks. Use a model such as "
                "google/paligemma2-3b-mix-448; a PaliGemma GGUF also needs --mmproj."
            )

    def _locate(self, prompt: str, image: Any, sampling: Mapping[str, Any]) -> tuple[str, tuple[int, int]]:
        self._require_paligemma()
        options = GEOMETRY_SAMPLING | {name: value for name, value in sampling.items() if value is not None}
        features = self.encode_image(image)
        completion = self.chat(prompt, images=[features], **options)
        if completion.finish_reason == "length":
            notices.warning(
                "The list of objects was cut off after %d tokens: raise max_tokens.", len(completion.tokens)
            )
        return completion.text, features.size

    def _score(self, read: Input, positions: Iterable[int] | None) -> NDArray[np.float32]:
        picked = _positions(positions, len(read.tokens))
        if not picked:
            return np.empty((0, self.vocabulary_size), np.float32)
        if (size := 4 * len(picked) * self.vocabulary_size) > LARGE_RESULT_BYTES and size > available_memory():
            raise OutOfMemoryError(f"These logits need {size / 1e9:.1f} GB of memory. Pick fewer with positions=.")
        wanted = sorted(set(picked))
        request = Scoring(read, wanted, self.vocabulary_size)
        self._engine.submit([request])
        try:
            logits = request.result()
        except BaseException:
            self._engine.cancel(request)
            raise
        return logits if picked == wanted else logits[np.searchsorted(wanted, picked)]

    def _sampling(self, options: Mapping[str, Any]) -> Sampling:
        return Sampling.resolve(options, self._text.sampling, self.vocabulary_size)

    def _generation(
        self,
        prompt: Input,
        sampling: Sampling,
        is_reply: bool,
        toolbox: Toolbox | None = None,
        thinking: bool | None = None,
    ) -> Generation:
        if (room := self.context - len(prompt.tokens)) < 1 and sampling.max_tokens != 0:
            raise self._reader.too_long(f"{len(prompt.tokens)} tokens")
        if sampling.prompt_logprobs is not None and (prompt.blocks or prompt.embeddings is not None):
            raise UnsupportedError("A prompt can be scored only if it is text that is read from left to right.")
        if is_reply and self._tuned_is_guess:
            self._tuned_is_guess = False
            notices.warning(
                "%s has no chat template, and is probably %s. Using its family's; --tuned or --base settles the guess.",
                self.name,
                "instruction-tuned, by its name" if self.tuned else "a base model, which does better with --raw",
            )
        tokenizer = self._text.tokenizer
        # A hidden token gives no text that a stop string could match.
        stop_tokens = self._hidden_tokens.intersection(map(tokenizer.token_id, sampling.stop))
        end_tokens = stop_tokens if sampling.ignore_eos else stop_tokens | self._text.end_tokens
        starts_text = is_reply or self._hidden_tokens.issuperset(prompt.tokens)
        decoder = TextDecoder(tokenizer, self._hidden_tokens, starts_text=starts_text)
        schema = None if sampling.json_schema is None else plain_schema(sampling.json_schema, "json_schema")
        encoder, is_free = self._reader.encoder, schema is None and toolbox is None
        reply: Reply
        if is_reply and encoder.marks:
            opened = encoder.opens_thought(prompt.tokens)
            reply = MarkedReply(decoder, sampling.stop, encoder.marks, opened)
            # Unasked, the model may still write an empty thought. Only a forced answer must come at once.
            may_think = bool(thinking or (toolbox and not toolbox.required and schema is None))
            grammar = None if is_free else self._grammars.marked(schema, toolbox, encoder.marks, may_think, opened)
        else:
            reply = Reply(decoder, sampling.stop, may_call=toolbox is not None)
            grammar = None if is_free else self._grammars.grammar(schema, toolbox)
        return Generation(prompt, sampling, reply, grammar, end_tokens, room)

    @cached_property
    def _grammars(self) -> "Grammars":
        from gemmule.chat.grammar import Grammars  # most programs need none

        self._text.tokenizer.encode("")  # a missing tokenizer is the first thing to report
        return Grammars(self._text.tokenizer, self._hidden_tokens, self._text.end_tokens, self.vocabulary_size)

    def _start(self, requests: Sequence[Generation]) -> list[Stream]:
        streams = [
            Stream(each.channel, partial(self._engine.cancel, each), list(each.prompt.tokens)) for each in requests
        ]
        self._engine.submit(requests)
        return streams


def _positions(positions: Iterable[int] | None, length: int) -> list[int]:
    if positions is None:
        return list(range(length))
    picked = list(positions) if isinstance(positions, Iterable) else [positions]
    for position in picked:
        if not isinstance(position, numbers.Integral) or not -length <= position < length:
            raise OptionError(f"positions holds {position!r}, but the prompt's run from 0 to {length - 1}.")
    return [int(position) % length for position in picked]
