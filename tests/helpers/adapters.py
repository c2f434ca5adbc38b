"""LoRA adapters, made by peft."""

import peft
import torch


def adapt(model, folder, strength=0.08, **options):
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **options}))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight += strength * torch.randn(weight.shape, generator=generator)
    adapted.save_pretrained(folder)
    return adapted.eval()
