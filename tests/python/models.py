"""Models for the tests: wide enough for their tensors to move, and cheap to compute."""

import torch
import torch.nn.functional as F
from mock_gpu import placed
from torch import nn
from torch.utils.checkpoint import checkpoint

VOCAB = 256
STEPS = 7


class Block(nn.Module):
    is_checkpointed = False

    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down, self.drop = nn.Linear(width, 2 * width), nn.Linear(2 * width, width), nn.Dropout(dropout)

    def forward(self, x):
        return checkpoint(self.compute, x, use_reentrant=False) if self.is_checkpointed else self.compute(x)

    def compute(self, x):
        return x + self.drop(self.down(F.gelu(self.up(self.norm(x)))))


class Net(nn.Module):
    """The weights of a block take 16 * width**2 bytes."""

    def __init__(self, layers=3, width=128, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.head = nn.Linear(width, VOCAB, bias=False)
        placed(self)

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.body(self.embed(tokens))).float(), tokens.roll(1))


def batch(step, length=160):
    return placed(torch.randint(VOCAB, (length,), generator=torch.Generator().manual_seed(step)))


def train(see, model, optimizer=None, data=batch, before=None, after=None, steps=STEPS):
    """`before` and `after` get the step's number on either side of the update. A recording ends with step 3."""
    placed(model)
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for step in range(steps):
        loss = model(data(step))
        loss.backward()
        if before:
            before(step)
        optimizer.step()
        optimizer.zero_grad()
        if after:
            after(step)
        see(loss)
    see(model, optimizer)
