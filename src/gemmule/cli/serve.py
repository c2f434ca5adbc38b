"""`gemmule serve`."""

from typing import Annotated

from typer import Argument, Option

import gemmule
from gemmule.cli import options
from gemmule.cli.options import LOAD_OPTIONS, pick


def serve(
    sources: Annotated[
        list[str],
        Argument(metavar="MODEL...", help="Models, or TOML files that describe them. The first is loaded at start."),
    ],
    host: Annotated[
        str, Option(help="The address to listen on. 0.0.0.0 opens the server to the network.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="11434 stands in for Ollama; 0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="GEMMULE_API_KEY", help="Clients must send this key.")] = None,
    allow_host: Annotated[
        list[str] | None, Option(help="A name that clients may call this server. Repeatable.")
    ] = None,
    allow_origin: Annotated[list[str] | None, Option(help="A web site whose pages may call it. Repeatable.")] = None,
    max_queue: Annotated[int, Option(min=1, help="Unfinished answers, past which requests get a 503.")] = 512,
    mask_decoder: options.MaskDecoder = None,
    memory: options.Memory = None,
    quantize: options.Quantize = None,
    precision: options.Precision = "fast",
    context: options.Context = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    draft: options.Draft = None,
    lora: options.Lora = None,
    tokenizer: options.Tokenizer = None,
    mmproj: options.Mmproj = None,
    config: options.Config = None,
    weights_cache: options.WeightsCache = None,
    tuned: options.Tuned = None,
    pan_and_scan: options.PanAndScan = None,
    image_tokens: options.ImageTokens = None,
) -> None:
    """Serve models over OpenAI's and Ollama's APIs, with a web page."""
    shared = {
        name: value for name, value in pick(locals(), LOAD_OPTIONS).items() if value is not None and name != "memory"
    }
    if api_key is not None and not api_key.strip():
        raise gemmule.OptionError("--api-key is empty, which would leave the server open. Give a key, or leave it out.")

    from gemmule.server import process, settings  # slow to import

    models = settings.model_settings(sources, shared)
    if len(models) > 1 and (own := [name for name in ("lora", "mmproj", "draft", "weights_cache") if name in shared]):
        raise gemmule.OptionError(
            f"--{own[0].replace('_', '-')} belongs to one model. With several, set it in a TOML file."
        )
    key, hosts, origins = api_key and api_key.strip(), allow_host or (), allow_origin or ()
    process.serve(settings.Settings(models, host, port, key, hosts, origins, max_queue, memory, mask_decoder))
