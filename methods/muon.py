"""The optimiser of the small preset and of plus, which have few epochs in which to learn."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from common import Trainer

MOMENTUM = 0.85


def whitening(grams: Tensor) -> Tensor:
    """For a stack of X X', each Q such that the singular values of Q X are near 1.

    These are three of Muon's Newton-Schulz steps, taken on X X', which is far smaller than X.
    """
    squares = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-14
    gram = grams / squares
    eye = torch.eye(grams.shape[1], device=grams.device)
    steps: list[Tensor] = []
    for _ in range(3):
        if steps:
            gram = steps[-1] @ gram @ steps[-1]
        step = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315)  # b G + c G G
        steps.append(step.add_(eye, alpha=3.4445))  # + a I
    return steps[2] @ steps[1] @ steps[0] * squares.rsqrt()


def as_matrix(kernel: Tensor) -> Tensor:
    """A row for each output channel. It is a view, whichever way the kernel is stored."""
    stored = kernel if kernel.is_contiguous() else kernel.permute(0, 2, 3, 1)
    return stored.view(len(kernel), -1)


class MuonTrainer(Trainer):
    """A Trainer whose convolutions follow their orthogonalised momentum (Muon, Jordan et al.).

    Faint directions get as long a step as strong ones, which brings out a weak signal in fewer
    epochs. torch.optim.Muon takes no convolutions, and needs bfloat16, which most CPUs lack.
    """

    def __init__(
        self, model: nn.Module, lr: float, steps: int, name: str, steady: bool = False
    ) -> None:
        super().__init__(model, lr, steps, name, steady)
        self.momenta: dict[int, dict[Tensor, Tensor]] = defaultdict(dict)  # by width, to stack
        for kernel in (p for p in model.parameters() if p.ndim == 4):
            self.momenta[len(kernel)][kernel] = torch.zeros_like(as_matrix(kernel))

    @torch.no_grad()
    def update(self, lr: float) -> None:
        for momenta in self.momenta.values():
            aheads = []
            for kernel, momentum in momenta.items():
                assert kernel.grad is not None
                gradient = as_matrix(kernel.grad)
                kernel.grad = None  # AdamW now passes it by
                momentum.lerp_(gradient, 1 - MOMENTUM)
                aheads.append(gradient.lerp_(momentum, MOMENTUM))  # Nesterov
            whitened = whitening(torch.stack([ahead @ ahead.T for ahead in aheads]))
            for kernel, q, ahead in zip(momenta, whitened, aheads, strict=True):
                as_matrix(kernel).addmm_(q, ahead, alpha=-10 * lr)
        super().update(lr)
