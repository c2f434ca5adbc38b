"""/v1/audio/transcriptions."""

import zlib
from collections.abc import AsyncIterator
from statistics import fmean
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Response, UploadFile
from pydantic import BaseModel, Field
from starlette.responses import PlainTextResponse

from gemmule.core.sampling import without_unset
from gemmule.runtime.results import Completion
from gemmule.runtime.subtitles import as_srt, as_vtt
from gemmule.runtime.transcription import PIECES_AT_ONCE, SAMPLING, Transcript, Transcription, TranscriptSegment
from gemmule.server.errors import ApiError, Json, as_json
from gemmule.server.generation_request import ChatPrompt, GenerationRequest
from gemmule.server.logprobs import described_logprobs
from gemmule.server.openai.common import event_stream
from gemmule.server.openai.errors import error_body
from gemmule.server.protocol import ServiceDep, StateDep
from gemmule.server.request_state import RequestState
from gemmule.server.service import InferenceService, RunningRequest

router = APIRouter()


class TranscriptionRequest(BaseModel):
    file: UploadFile
    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    temperature: Annotated[float | None, Field(ge=0, allow_inf_nan=False)] = None
    max_tokens: Annotated[int | None, Field(ge=1)] = None  # for each piece
    stream: bool = False
    include: Annotated[list[Literal["logprobs"]], Field(alias="include[]")] = []
    granularities: Annotated[list[Literal["segment"]], Field(alias="timestamp_granularities[]")] = []


class _Job:
    """A transcription's way through the service, a group of pieces at a time."""

    def __init__(
        self, form: TranscriptionRequest, work: Transcription, service: InferenceService, state: RequestState
    ) -> None:
        self._form = form
        self._work = work
        self._service = service
        self._state = state
        self._groups = iter(work.chats(1 if form.stream else PIECES_AT_ONCE))
        self._running: RunningRequest | None = None
        self._completions: list[Completion] = []
        asked = {"temperature": form.temperature, "max_tokens": form.max_tokens}
        asked["logprobs"] = 0 if form.include or form.response_format == "verbose_json" else None
        self._sampling = {**SAMPLING, **service.manager.find(state.model).settings.sampling, **without_unset(asked)}

    async def start_next(self) -> None:
        prompts = [ChatPrompt(chat) for chat in next(self._groups, ())]
        request = GenerationRequest(self._state.model, prompts, self._sampling)
        self._running = await self._service.start(request, self._state) if prompts else None

    async def transcript(self) -> Transcript:
        while self._running:
            self._completions += await self._running.results()
            await self.start_next()
        return self._work.transcript(self._completions)

    async def events(self) -> AsyncIterator[str]:
        """The deltas add up to the transcript, in which each piece's text is stripped."""
        gap = ""
        while self._running:
            sent = ""
            said = ""
            async for _, piece in self._running.pieces():
                said += piece.text
                delta = said.strip()[len(sent) :]
                if delta:
                    yield _event({"type": "transcript.text.delta", "delta": delta if sent else gap + delta})
                    sent += delta
                    gap = " "
            self._completions += await self._running.results()
            await self.start_next()
        yield _event({"type": "transcript.text.done", **self.plain(await self.transcript())})
        yield "data: [DONE]\n\n"

    def plain(self, transcript: Transcript) -> dict[str, Any]:
        read = sum(each.prompt_tokens for each in self._completions)
        written = sum(len(each.tokens) for each in self._completions)
        usage = {"type": "tokens", "input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        content = {"text": transcript.text, "truncated": transcript.truncated, "usage": usage}
        if not self._form.include:
            return content
        assert self._state.held
        logprobs = [logprob for each in self._completions for logprob in each.logprobs or ()]
        return content | {"logprobs": described_logprobs(self._state.held, logprobs)}

    def verbose(self, transcript: Transcript) -> dict[str, Any]:
        return {
            "task": "transcribe",
            "language": (self._work.language or "unknown").lower(),
            "duration": transcript.seconds,
            "text": transcript.text,
            "truncated": transcript.truncated,
            "segments": [self._segment(index, segment) for index, segment in enumerate(transcript.segments)],
            "usage": {"type": "duration", "seconds": transcript.seconds},
        }

    def _segment(self, index: int, segment: TranscriptSegment) -> dict[str, Any]:
        text = segment.text.encode()
        return {
            "id": index,
            "seek": round(100 * segment.start),
            "start": segment.start,
            "end": segment.end,
            "text": segment.text,
            "tokens": segment.completion.tokens,
            "temperature": self._sampling["temperature"],
            "avg_logprob": fmean([each.logprob for each in segment.completion.logprobs or ()] or [0.0]),
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "no_speech_prob": 0.0,  # the model gives none, and clients require it
        }


def _event(content: dict[str, Any]) -> str:
    return f"data: {as_json(content)}\n\n"


@router.post("/v1/audio/transcriptions")
async def transcriptions(
    form: Annotated[TranscriptionRequest, Form(media_type="multipart/form-data")], service: ServiceDep, state: StateDep
) -> Response:
    if form.stream and form.response_format not in ("json", "text"):
        raise ApiError(400, f"stream gives text alone, and no {form.response_format}.", param="response_format")
    listeners = (each.name for each in service.manager.models if "audio" in each.capabilities)
    name = service.manager.find(form.model or next(listeners, None)).name
    await service.admit_long_sound(state)
    _, model = await service.use(name, state)
    sound = await form.file.read()
    work = await service.compute(lambda: Transcription(model, sound, form.language or None, form.prompt))
    job = _Job(form, work, service, state)
    await job.start_next()  # what the model refuses is refused before a stream begins
    if form.stream:
        return event_stream(job.events(), lambda error: _event(error_body(error)))

    transcript = await job.transcript()
    headers = {"X-Transcript-Truncated": "true"} if transcript.truncated else None
    match form.response_format:
        case "json":
            return Json(job.plain(transcript), headers=headers)
        case "verbose_json":
            return Json(job.verbose(transcript), headers=headers)
        case "srt":
            return PlainTextResponse(as_srt(transcript), headers=headers)
        case "vtt":
            return PlainTextResponse(as_vtt(transcript), headers=headers, media_type="text/vtt")
    return PlainTextResponse(transcript.text + "\n", headers=headers)
