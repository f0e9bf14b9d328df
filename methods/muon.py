"""The optimiser of the small preset, whose slim network has few epochs in which to learn."""

import torch
from torch import Tensor, nn

from common import Trainer


def orthogonalise(matrix: Tensor) -> Tensor:
    """Push a matrix's singular values toward 1, by three of Muon's Newton-Schulz steps."""
    x: Tensor = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class MuonTrainer(Trainer):
    """A Trainer whose convolutions follow their orthogonalised momentum (Muon, Jordan et al.).

    Faint directions get as long a step as strong ones, which brings out a weak signal in fewer
    epochs. torch.optim.Muon takes no convolutions, and needs bfloat16, which most CPUs lack.
    """

    def __init__(self, model: nn.Module, lr: float, steps: int, name: str) -> None:
        super().__init__(model, lr, steps, name)
        self.momenta = {p: torch.zeros_like(p) for p in model.parameters() if p.ndim == 4}

    @torch.no_grad()
    def update(self, lr: float) -> None:
        for weight, momentum in self.momenta.items():
            assert weight.grad is not None
            ahead = weight.grad.add(momentum.mul_(0.85).add_(weight.grad), alpha=0.85)  # Nesterov
            ahead = ahead.permute(0, 2, 3, 1)  # the order in memory, so that nothing is copied
            direction = orthogonalise(ahead.flatten(1)).view(ahead.shape).permute(0, 3, 1, 2)
            weight.sub_(direction, alpha=10 * lr)
            weight.grad = None  # AdamW now passes it by
        super().update(lr)
