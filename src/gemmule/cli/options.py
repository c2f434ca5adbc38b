"""The options that several commands share, under the names that they have in Python."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gemmule import OptionError
from gemmule.chat.schemas import MAX_CHARACTERS, Schema, plain_schema
from gemmule.core.text import decode_text

LOAD_OPTIONS = (
    "quantize",
    "precision",
    "context",
    "memory",
    "threads",
    "device",
    "draft",
    "lora",
    "tokenizer",
    "mmproj",
    "config",
    "tuned",
    "weights_cache",
    "pan_and_scan",
    "image_tokens",
)
SAMPLING_OPTIONS = (
    *("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "ignore_eos", "repetition_penalty"),
    *("repeat_last_n", "presence_penalty", "frequency_penalty", "logprobs", "speculate"),
)


def _loading(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel="Loading")


def sampling(text: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel="Sampling (defaults come from the model)")


Source = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A hub name, a Hugging Face folder, a safetensors, GGUF or .sbs file, ollama:NAME or kaggle:HANDLE.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Quantize = Annotated[str | None, _loading("Convert while loading: q4_0, q8_0, sfp, bf16 or f32.", metavar="TYPE")]
Precision = Annotated[str, _loading("fast, or float32 for float32 activations and cache.", metavar="MODE")]
Context = Annotated[int | None, _loading("Tokens of prompt and answer. Default: the model's own, or what fits.")]
Memory = Annotated[str | None, _loading("The most to use, such as 6GB. Default: what is available.", metavar="SIZE")]
Threads = Annotated[int | None, _loading("Default: the physical cores that this process may use.")]
Device = Annotated[str, _loading("cpu, or with the torch extra: torch:cuda, torch:mps or torch:cpu.", metavar="NAME")]
Lora = Annotated[str | None, _loading("A PEFT adapter: a folder or a hub name.", metavar="PATH")]
Draft = Annotated[str | None, _loading("A small model of the same vocabulary, to guess ahead.", metavar="MODEL")]
Mmproj = Annotated[str | None, _loading("The image encoder of a GGUF.", metavar="PATH")]
PanAndScan = Annotated[bool | None, _loading("Gemma 3: show the model crops of a wide or tall image too.")]
ImageTokens = Annotated[int | None, _loading("Gemma 4: the budget of an image: 70, 140, 280, 560 or 1120.")]
Images = Annotated[list[str] | None, Option("--image", metavar="FILE", help="An image for the prompt. Repeatable.")]
MaskDecoder = Annotated[Path | None, Option(help="For segment: vae-oid.npz. Default: from the hub.")]
WeightsCache = Annotated[
    str | None, _loading("A file that keeps the result of --quantize for the next start.", metavar="PATH")
]
Tokenizer = Annotated[str | None, _loading("A tokenizer.json, a tokenizer.model, or their folder.", metavar="PATH")]
Config = Annotated[
    str | None,
    _loading("For weights that describe nothing: a config.json, or a preset such as gemma2-2b.", metavar="PATH"),
]
Tuned = Annotated[
    bool | None,
    _loading("Whether the model is instruction-tuned. A base model gets no chat template.", "--tuned/--base"),
]

System = Annotated[str | None, Option(help="A system prompt.")]
Raw = Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")]
MaxTokens = Annotated[int | None, sampling("Default: until the context is full.")]
Temperature = Annotated[float | None, sampling("0 always takes the likeliest token.")]
TopK = Annotated[int | None, sampling("Keep this many of the likeliest tokens; 0 keeps all.")]
TopP = Annotated[float | None, sampling("Keep the likeliest tokens up to this total probability.")]
MinP = Annotated[float | None, sampling("Keep tokens at least this fraction as likely as the best.")]
Seed = Annotated[int | None, sampling("Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, sampling("End before this text. Repeatable.")]
IgnoreEos = Annotated[bool, sampling("Go on past end tokens.", "--ignore-eos")]
RepetitionPenalty = Annotated[float | None, sampling("Above 1, discourages tokens seen before.")]
RepeatLastN = Annotated[int | None, sampling("How far back that looks; -1 is everything.")]
PresencePenalty = Annotated[float | None, sampling("Subtracted from tokens already generated.")]
FrequencyPenalty = Annotated[float | None, sampling("The same, once for each time.")]
LogitBias = Annotated[list[str] | None, sampling("Add to a token's logit. Repeatable.", metavar="ID=BIAS")]
Logprobs = Annotated[int | None, sampling("In JSON output: log-probabilities, and this many alternatives.")]
Speculate = Annotated[bool, sampling("Guess ahead where the text repeats. It changes no token.")]
Thinking = Annotated[bool | None, sampling("Gemma 4: think before answering.")]
JsonSchema = Annotated[
    str | None, sampling("Answer in JSON that fits this schema: a file, or the JSON itself.", metavar="SCHEMA")
]


def sampling_options(arguments: dict[str, Any]) -> dict[str, Any]:
    biases, schema = _biases(arguments["logit_bias"] or []), read_schema(arguments["json_schema"])
    return pick(arguments, SAMPLING_OPTIONS) | {"logit_bias": biases or None, "json_schema": schema}


def check_raw(raw: bool, system: str | None, thinking: bool | None) -> None:
    if raw and (system is not None or thinking):
        option = "--thinking" if thinking else "--system"
        raise OptionError(f"{option} needs a chat template, which --raw turns off. Use one of them.")


def _biases(entries: list[str]) -> dict[int, float]:
    try:
        return {int(token): float(bias) for token, bias in (entry.split("=") for entry in entries)}
    except ValueError:
        raise OptionError(f"--logit-bias takes ID=BIAS, such as 106=-5, not {' '.join(entries)}.") from None


def read_schema(argument: str | None) -> Schema | None:
    if argument is None:
        return None
    if argument.lstrip().startswith("{"):
        return plain_schema(argument, "--json-schema")
    with Path(argument).open("rb") as file:
        return plain_schema(decode_text(file.read(4 * MAX_CHARACTERS + 8)), argument)


def pick(arguments: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: arguments[name] for name in names if name in arguments}
