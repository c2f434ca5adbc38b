"""Real models from the hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download, model_info


def download(name):
    """The folder of its settings and weights. File by file, since a mirror may lack the listing of a snapshot."""
    listed = [each.rfilename for each in model_info(name).siblings]
    for file in listed:
        if file.endswith(".json"):
            hf_hub_download(name, file)
    return Path(hf_hub_download(name, "model.safetensors")).parent
