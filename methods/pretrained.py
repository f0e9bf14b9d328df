"""The weights that --pretrained names, as stage 01 copies them into pretrained.pt."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common import ResNet18
from methods import METHODS, backbones
from support import options, storage
from support.errors import Refusal


def read_file(path: str) -> Any:
    from safetensors.torch import load_file

    if path.endswith(".safetensors"):
        return load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True)


def load_weights(settings: dict[str, Any], channels: int) -> dict[str, Any]:
    """A method with a network of its own takes any timm model. The others need a ResNet18."""
    source = settings["pretrained"]
    default = METHODS[settings["method"]].pretrained
    local = Path(source).exists() or Path(source).suffix in (".pth", ".pt", ".safetensors", ".bin")
    if not local:
        print(f"fetching {source} from Hugging Face, unless it is cached", flush=True)
    logging.disable(logging.WARNING)  # the hub's client would print two lines for each retry
    try:
        if default and not local:
            return backbones.describe(source.removeprefix("timm/"), settings["size"])
        if source == options.HUB_WEIGHTS:
            from huggingface_hub import hf_hub_download

            file = hf_hub_download(source, "model.safetensors")
            return as_our_body(read_file(file), source, channels)
        theirs = read_file(source)
        if default and "cls_token" in theirs:
            return backbones.describe(default, settings["size"], source)
        return as_our_body(theirs, source, channels)
    except (Refusal, MemoryError):
        raise
    except Exception as error:  # the network's, or a reader's
        cause = str(error).partition("\n")[0].partition(". ")[0][:120]
        kinds = "DINOv2-S or a ResNet18" if default else "a ResNet18"
        raise Refusal(
            f"cannot load {source} ({cause}): give --pretrained FILE, the .safetensors or .pth of "
            f"{kinds}, or use --method plus without it, which needs no download"
        ) from error


def has_changed(settings: dict[str, Any], channels: int, saved: Path | dict[str, Any]) -> bool:
    """Whether the file that a run took its weights from now holds others."""
    if not settings["pretrained"] or not Path(settings["pretrained"]).is_file():
        return False
    then = storage.load(saved) if isinstance(saved, Path) else saved
    now = load_weights(settings, channels)
    ours = then.get("state", then)
    theirs = now.get("state", now)
    return not all(name in theirs and torch.equal(ours[name], theirs[name]) for name in ours)


def as_our_body(theirs: Any, source: str, channels: int) -> dict[str, Tensor]:
    """A ResNet18 in torchvision's or timm's layout, as the state of our network's body."""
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
