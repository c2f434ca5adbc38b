"""What transformers' processor makes of a Gemma 4 prompt with images, sounds and a video."""

import torch
import transformers
from transformers.video_utils import VideoMetadata


def processed(tiny, prompt, images, sounds, frames, fps):
    """The ids and the model's other inputs.

    The video processor needs torchvision. The frames go through the image processor instead, which prepares them alike.
    """
    from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
    from transformers.models.gemma4_unified.processing_gemma4_unified import Gemma4UnifiedProcessor

    is_direct = tiny.name == "unified"
    processor = Gemma4UnifiedProcessor if is_direct else Gemma4Processor
    patches = {"patch_size": 6, "pooling_kernel_size": 1} if is_direct else {"patch_size": 2}
    pictures = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70, **patches)
    seen, watched = (dict(pictures(list(each), return_tensors="pt")) for each in (images, frames))
    extractor = getattr(transformers, f"Gemma4{'Unified' * is_direct}AudioFeatureExtractor")()
    heard = dict(extractor(sounds, return_tensors="pt"))
    video = {
        "num_soft_tokens_per_video": watched["num_soft_tokens_per_image"],
        "video_metadata": [VideoMetadata(len(frames), fps, frames_indices=list(range(len(frames))))],
    }
    replacements = {
        "<|image|>": [processor.replace_image_token(tiny.tokenizer, seen, i) for i in range(len(images))],
        "<|audio|>": [processor.replace_audio_token(tiny.tokenizer, heard, i) for i in range(len(sounds))],
        "<|video|>": [processor.replace_video_token(tiny.tokenizer, video, 0)],
    }
    for marker, texts in replacements.items():
        first, *rest = prompt.split(marker)
        prompt = first + "".join(text + after for text, after in zip(texts, rest, strict=True))

    del seen["num_soft_tokens_per_image"]
    inputs = seen | heard | {"num_frames_per_video": torch.tensor([len(frames)])}
    inputs |= {"pixel_values_videos": watched["pixel_values"], "video_position_ids": watched["image_position_ids"]}
    return tiny.tokenizer.encode(prompt, add_special_tokens=False), inputs
