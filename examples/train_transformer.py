"""Train a small transformer twice, with wavenorm's norms and with torch's, and compare the losses.

Without a GPU, the same kernels run in Triton's interpreter.
"""

import argparse
import os
from types import ModuleType

import torch
import torch.nn.functional as F

import wavenorm as wn

VOCABULARY, WIDTH, HEADS, LAYERS = 32, 64, 4, 2
BATCH, LENGTH = 4, 16


class Block(torch.nn.Module):
    """A pre-norm block, with RMSNorm on its queries and keys as well."""

    def __init__(self, norms: ModuleType) -> None:
        super().__init__()
        self.attention_norm = norms.RMSNorm(WIDTH)
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.query_norm = norms.RMSNorm(WIDTH // HEADS)
        self.key_norm = norms.RMSNorm(WIDTH // HEADS)
        self.projection = torch.nn.Linear(WIDTH, WIDTH)
        self.mlp = torch.nn.Sequential(
            norms.LayerNorm(WIDTH),
            torch.nn.Linear(WIDTH, 4 * WIDTH),
            torch.nn.GELU(),
            torch.nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Apply attention, then the MLP."""
        # These are strided views of one projection, which wavenorm reads where they lie.
        query, key, value = (
            self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(
            self.query_norm(query), self.key_norm(key), value, is_causal=True
        )
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def train(norms: ModuleType, steps: int, device: str) -> list[float]:
    """Teach a model to count in threes, and return each step's loss."""
    torch.manual_seed(0)
    blocks = [Block(norms) for _ in range(LAYERS)]
    model = torch.nn.Sequential(
        torch.nn.Embedding(VOCABULARY, WIDTH),
        *blocks,
        norms.LayerNorm(WIDTH),
        torch.nn.Linear(WIDTH, VOCABULARY),
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(steps):
        tokens = ((torch.randint(VOCABULARY, (BATCH, 1)) + 3 * torch.arange(LENGTH + 1)) % VOCABULARY).to(
            device
        )
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    """Print both runs' losses side by side."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"

    ours, theirs = train(wn.nn, steps, device), train(torch.nn, steps, device)
    print("step   wavenorm      torch")
    for step, losses in enumerate(zip(ours, theirs, strict=True), 1):
        print("{:4}  {:9.6f}  {:9.6f}".format(step, *losses))
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs))
    print("The losses match.")


if __name__ == "__main__":
    main()
