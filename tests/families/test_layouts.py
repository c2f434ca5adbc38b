"""A tensor is taken by its shape, and never by its number of elements."""

import numpy as np
import pytest
from helpers import DATA, copy_of
from helpers.vision import picture
from safetensors.torch import load_file, save_file

import gemmule
from gemmule.checkpoints.opening import open_checkpoint


def with_tensor(source, folder, ending, change):
    tensors = load_file(path := copy_of(source, folder) / "model.safetensors")
    name = next(name for name in tensors if name.endswith(ending))
    save_file(tensors | {name: change(tensors[name]).contiguous()}, path)
    return folder


@pytest.mark.parametrize("name", ["gemma3", "paligemma2", "smolvlm"])
def test_a_patch_kernel_with_its_channels_last(vision, tmp_path, name):
    source = vision(name).folder
    moved = with_tensor(source, tmp_path, "patch_embedding.weight", lambda kernel: kernel.permute(0, 2, 3, 1))
    ours, usual = (open_checkpoint(folder).tensors["vision.patches"].values() for folder in (moved, source))
    assert np.array_equal(ours, usual)


def test_a_folder_that_mlx_vlm_saved():
    source = DATA / "sbs" / "tiny-paligemma2" / "hf"
    ours, usual = (
        gemmule.load(folder, tokenizer=source).logits("caption", images=[picture()])
        for folder in (DATA / "mlx-vlm" / "paligemma2", source)
    )
    assert np.array_equal(ours, usual)


@pytest.mark.parametrize(
    ("name", "ending", "change"),
    [
        ("paligemma2", "patch_embedding.weight", lambda kernel: kernel.permute(0, 2, 1, 3)),
        ("paligemma2", "patch_embedding.weight", lambda kernel: kernel.flatten(1)),
        ("experts", "experts.down_proj", lambda experts: experts.transpose(0, 1)),
        ("experts", "experts.gate_up_proj", lambda experts: experts.reshape(45, 14, -1)),
        ("experts", "position_embedding_table", lambda table: table.transpose(0, 1)),
        ("unified", "pos_embedding", lambda table: table.transpose(0, 1)),
    ],
)
def test_other_layouts_are_unsupported(vision, gemma4, tmp_path, name, ending, change):
    source = (vision if name == "paligemma2" else gemma4)(name).folder
    folder = with_tensor(source, tmp_path, ending, change)
    try:
        fault = open_checkpoint(folder).vision_fault
    except gemmule.UnsupportedError as error:
        fault = str(error)
    assert "That layout is not supported" in fault
