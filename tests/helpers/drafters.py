"""Tiny random drafters for the tiny Gemma 4s, built by transformers."""

from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers

from helpers.gemma4 import FULL, LARGE, SLIDING, TEXT, TinyGemma4, _randomise
from helpers.ggufs import finish

LAYERS = {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "num_attention_heads": 4}
SIZES = {"hidden_size": 64, "intermediate_size": 70, "vocab_size": 507}  # without the tokens of images
CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 13, "centroid_intermediate_top_k": 3}


@dataclass
class TinyDrafter:
    model: TinyGemma4
    folder: Path
    reference: torch.nn.Module

    @staticmethod
    def build(model, folder, **changes):
        """As among the published ones, that of E2B has clusters."""
        kind = "gemma4_unified" if model.name == "unified" else "gemma4"
        text = TEXT | LAYERS | SIZES | ({} if model.name == "e2b" else LARGE) | {"model_type": f"{kind}_text"}
        if kind == "gemma4":
            text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        options = {"backbone_hidden_size": TEXT["hidden_size"], **(CLUSTERS if model.name == "e2b" else {}), **changes}
        config = transformers.AutoConfig.for_model(f"{kind}_assistant", text_config=text, **options)
        drafter = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        _randomise(drafter)
        if config.use_ordered_embeddings:
            order = np.random.default_rng(0).permutation(SIZES["vocab_size"])
            drafter.masked_embedding.token_ordering.copy_(torch.from_numpy(order))
        drafter.save_pretrained(folder)
        return TinyDrafter(model, folder, drafter)

    def model_outputs(self, ids, pixels=None):
        model, ids = self.model.reference, torch.tensor([ids])
        slots = (ids == model.config.image_token_id).long()
        wanted = {"output_hidden_states": True, "return_shared_kv_states": True, "use_cache": False}
        with torch.inference_mode():
            masks = model.create_masks_for_generate(model.config, torch.zeros(*ids.shape, 1), None, None, None, slots)
            return model(input_ids=ids, attention_mask=masks, **wanted, **pixels or {})

    def logits(self, outputs, position, tokens):
        """After each of `tokens`: the one at `position`, and guesses. It sees the keys before, within the window."""
        starts = {FULL: 0, SLIDING: max(0, position + 1 - TEXT["sliding_window"])}
        shared = {
            kind: tuple(side[:, :, start:position] for side in outputs.shared_kv_states[kind])
            for kind, start in starts.items()
        }
        state, rows = outputs.hidden_states[-1][:, position - 1 : position], []
        with torch.inference_mode():
            for token in tokens:
                embedding = self.model.reference.get_input_embeddings()(torch.tensor([[token]]))
                result = self.reference(
                    inputs_embeds=torch.cat([embedding, state], -1),
                    position_ids=torch.tensor([[position]]),
                    shared_kv_states=shared,
                )
                state = result.last_hidden_state
                rows.append(result.logits[0, 0].numpy())
        return rows

    def write_gguf(self, path):
        """As llama.cpp's earlier converter did, with the clusters' tensors, which nothing reads."""
        text = self.reference.config.text_config
        writer = gguf.GGUFWriter(path, "gemma4-assistant")
        sizes = {
            "block_count": 3,
            "context_length": text.max_position_embeddings,
            "embedding_length": text.hidden_size,
            "embedding_length_out": self.reference.config.backbone_hidden_size,
            "feed_forward_length": SIZES["intermediate_size"],
            "attention.head_count": LAYERS["num_attention_heads"],
            "attention.key_length": TEXT["global_head_dim"],
            "attention.key_length_swa": TEXT["head_dim"],
            "attention.shared_kv_layers": 3,
            "attention.sliding_window": TEXT["sliding_window"],
        }
        for key, value in sizes.items():
            writer.add_uint32(f"gemma4-assistant.{key}", value)
        writer.add_head_count_kv([2, 2, 2 if self.model.name == "e2b" else 1])
        writer.add_sliding_window_pattern([True, True, False])
        writer.add_tensor("rope_freqs.weight", np.array([1] * 7 + [1e30] * 21, np.float32))
        writer.add_tensor("masked_embd_ordering", np.arange(SIZES["vocab_size"], dtype=np.int32))
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, 3)
        for name, values in self.reference.state_dict().items():
            stem = name.removesuffix(".weight")
            if not stem.startswith(("lm_head", "masked_embedding")):
                stored = f"nextn.{stem}" if stem.endswith("_projection") else names.get_name(stem)
                writer.add_tensor(f"{stored}.weight", values.numpy())
        finish(writer)
        return path
