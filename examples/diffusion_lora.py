"""LoRA on a diffusers transformer under Accelerate, with checkpointing, resolution buckets, a moving average and
sampling during the training. The model and its latents are random. Nothing here knows about offloading.

offplan auto --limit 70% -- accelerate launch diffusion_lora.py
"""

import argparse

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import set_seed
from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel
from diffusers.training_utils import EMAModel
from peft import LoraConfig

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="adapters")
for flag, default in {"layers": 12, "heads": 8, "size": 32, "steps": 20, "sample-every": 10}.items():
    parser.add_argument(f"--{flag}", type=int, default=default)
args = parser.parse_args()

set_seed(0)
accelerator, width = Accelerator(), 64 * args.heads
model = SD3Transformer2DModel(
    num_layers=args.layers,
    num_attention_heads=args.heads,
    joint_attention_dim=width,
    caption_projection_dim=width,
    pooled_projection_dim=width,
    pos_embed_max_size=args.size,
).requires_grad_(False)
model.add_adapter(LoraConfig(r=32, target_modules=["to_q", "to_k", "to_v", "to_out.0"], init_lora_weights="gaussian"))
model.enable_gradient_checkpointing()
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(trained, lr=1e-4))
average = EMAModel(trained)
buckets = [(args.size, args.size), (args.size * 3 // 4, args.size * 5 // 4), (args.size * 5 // 4, args.size * 3 // 4)]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(1, *shape, device=accelerator.device)


def velocity(latents: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
    return model(latents, random(16, width), random(width), timestep.to(latents.device).view(1)).sample


@torch.no_grad()
def sample() -> torch.Tensor:
    scheduler, latents = FlowMatchEulerDiscreteScheduler(), random(16, *buckets[0])
    scheduler.set_timesteps(3)
    for timestep in scheduler.timesteps:
        latents = scheduler.step(velocity(latents, timestep), timestep, latents).prev_sample
    return latents


for step in range(args.steps):
    clean, noise = (random(16, *buckets[step % len(buckets)]) for _ in range(2))
    level = torch.rand(())
    loss = F.mse_loss(velocity(clean.lerp(noise, float(level)), 1000 * level), noise - clean)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    average.step(trained)
    print(f"step {step}: loss {loss.item()!r}")
    if (step + 1) % args.sample_every == 0:
        print(f"step {step}: a sample with the mean {sample().mean().item()!r}")

average.copy_to(trained)
accelerator.unwrap_model(model).save_lora_adapter(args.output)
