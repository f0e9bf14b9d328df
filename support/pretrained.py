"""Pretrained ResNet18 weights, in our network's layout."""

import shlex
import sys

import torch
from torch import Tensor

from common import ResNet18
from support import options
from support.errors import Refusal


def load_weights(source: str, channels: int) -> dict[str, Tensor]:
    """A ResNet18 in torchvision's or timm's layout, as the state of our network's body."""
    try:
        if source == options.HUB_WEIGHTS:
            from huggingface_hub import hf_hub_download

            source = hf_hub_download(source, "model.safetensors")
        if source.endswith(".safetensors"):
            from safetensors.torch import load_file

            theirs = load_file(source)
        else:
            theirs = torch.load(source, map_location="cpu", weights_only=True)
    except ImportError as error:
        install = shlex.join(
            [sys.executable, "-m", "pip", "install", "huggingface_hub", "safetensors"]
        )
        raise Refusal(f"these weights need {error.name}: run {install}") from error
    except Exception as error:  # the network's, or a reader's
        cause = str(error).partition("\n")[0][:120]
        raise Refusal(
            f"cannot load {source} ({cause}): give --pretrained the .safetensors or .pth file "
            "of a ResNet18"
        ) from error

    body = ResNet18(1, slim=False).body
    state = body.state_dict()
    ours = {their_name(name): name for name in state if not name.endswith("num_batches_tracked")}
    try:
        for name, our_name in ours.items():
            state[our_name] = theirs[name]
        # A deeper network, such as ResNet34, has all these tensors and more.
        if more := [n for n in theirs if n.startswith("layer") and "weight" in n and n not in ours]:
            raise KeyError(more[0])
        body.load_state_dict(state)
    except (KeyError, TypeError, IndexError, RuntimeError) as error:
        raise Refusal(
            f"{source} is no ResNet18 in torchvision's or timm's layout: give --pretrained one"
        ) from error
    if channels == 1:  # grey is the same value in each channel
        state["0.0.weight"] = state["0.0.weight"].sum(1, keepdim=True)
    return state


def their_name(name: str) -> str:
    """torchvision's name for a tensor of our body: 5.first.1.bias is layer2.0.bn1.bias."""
    index, *part, member, tensor = name.split(".")
    kind = ["conv", "bn"][int(member)]
    if not part:
        return f"{kind}1.{tensor}"
    layer, block = divmod(int(index) - 3, 2)
    module = {"first": f"{kind}1", "second": f"{kind}2", "shortcut": f"downsample.{member}"}
    return f"layer{layer + 1}.{block}.{module[part[0]]}.{tensor}"
