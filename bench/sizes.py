"""The benchmarks' workloads, by name."""

from typing import NamedTuple


class Size(NamedTuple):
    model: str
    layers: int
    width: int
    classes: int  # The vocabulary, or the labels.
    batch: int
    length: int  # Of a sequence, or of an image's side.
    head_width: int = 64
    kv_heads: int = 0
    hidden: int = 0
    rank: int = 0
    tied: bool = False
    precision: str = "float32"  # Or bfloat16 throughout, or autocast: float32 weights with bfloat16 arithmetic.

    @property
    def tokens(self) -> int:
        """In a step. An image counts as one."""
        return self.batch * (1 if self.model == "resnet" else self.length)


def llama(layers: int, width: int, **shape: int) -> Size:
    return Size("llama", layers, width, 128256, 4, 1024, kv_heads=8, precision="bfloat16", **shape)


SIZES = {
    "gpt": Size("gpt", 14, 768, 6144, 4, 512),
    "resnet": Size("resnet", 16, 32, 1000, 16, 224),
    "lora": Size("llama", 8, 384, 4096, 6, 384, kv_heads=2, hidden=1024, rank=16),
    "llama-1b": llama(16, 2048, hidden=8192, tied=True),
    "llama-3b": llama(28, 3072, hidden=8192, tied=True, head_width=128),
    "llama-8b-lora": llama(32, 4096, hidden=14336, rank=16, head_width=128),
    # For the GPU check.
    "gpt-small": Size("gpt", 4, 512, 4096, 8, 256, precision="autocast"),
    "gpt-1b": Size("gpt", 18, 2048, 32000, 16, 1024, head_width=128, precision="autocast"),
    # The GPT's ticks and buffers with the least arithmetic: most buffers are just large enough to be managed.
    "gpt-narrow": Size("gpt", 14, 128, 128, 1, 128),
    # For trying the benchmarks out.
    "gpt-tiny": Size("gpt", 2, 128, 256, 4, 64),
    "resnet-tiny": Size("resnet", 4, 8, 10, 4, 64),
    "llama-tiny": Size("llama", 2, 128, 256, 4, 64, kv_heads=1, hidden=256, tied=True, precision="bfloat16"),
    "lora-tiny": Size("llama", 2, 128, 256, 4, 64, kv_heads=1, hidden=256, rank=4),
}
