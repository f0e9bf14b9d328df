"""Catch device mistakes with no GPU: storages are tagged as CUDA, and computed on the CPU."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)


def on_cuda(tensor):
    return getattr(tensor.untyped_storage(), "fake_cuda", False)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def tag(result):
    for tensor in tensors_in(result):
        tensor.untyped_storage().fake_cuda = True
    return result


def is_cuda(device):
    if isinstance(device, Tensor):
        return on_cuda(device)
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def move(tensor, cuda):
    return tensor if on_cuda(tensor) == cuda else tag(tensor.clone()) if cuda else tensor.clone()


class FakeCuda(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cuda") and on_cuda(*args):
            return CUDA if func.__self__.__name__ == "device" else True
        if name in ("cpu", "cuda"):
            return move(args[0], name == "cuda")
        if name == "to":
            given = [*args[1:], kwargs.pop("device", None)]
            places = [a for a in given if isinstance(a, str | torch.device | Tensor)]
            rest = ["cpu" if isinstance(a, str | torch.device) else a for a in args[1:]]
            result, cuda = func(args[0], *rest, **kwargs), is_cuda((places or args)[0])
            shared = result.untyped_storage() is args[0].untyped_storage()
            return move(result, cuda) if shared else tag(result) if cuda else result
        if name in ("device", "_parse_to", "__set__", "copy_", "_has_compatible_shallow_copy_type"):
            return func(*args, **kwargs)

        operands = tensors_in([args, kwargs])
        cuda = any(map(on_cuda, operands))
        if name in ("numpy", "__array__") and cuda:
            raise TypeError("a CUDA tensor cannot become a numpy array")
        if name in ("__getitem__", "__setitem__") and on_cuda(args[0]):
            # An index may be on the CPU, and so may what is written to a plain slice.
            operands = [args[0], *(tensors_in(args[2:]) if tensors_in(args[1]) else [])]
        if cuda and any(tensor.ndim and not on_cuda(tensor) for tensor in operands):
            raise RuntimeError(f"{name} mixes tensors on cuda:0 and on the CPU")
        if kwargs.get("device") is not None:
            wanted, kwargs["device"] = is_cuda(kwargs["device"]), "cpu"
            result = func(*args, **kwargs)
            return move(result, wanted) if operands else tag(result) if wanted else result
        result = func(*args, **kwargs)
        return tag(result) if cuda else result
