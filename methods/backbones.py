"""The pretrained network that --method frozen never trains, and its features."""

from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import common
from support.errors import Refusal

BATCH = 32
LEVELS = 4  # of a ResNet18: ImageNet's last features are about objects, the earlier about texture

# "state", and for a timm model its "name", "arguments", "mean", "std" and "middle" blocks.
# For a ResNet18, "turns" to average.
Network = dict[str, Any]


def create(name: str, size: int, pretrained: bool = False, **extra: Any) -> Any:
    import timm  # slow to import

    config = timm.models.get_pretrained_cfg(name, allow_unregistered=True)
    if config and config.fixed_input_size:
        extra["img_size"] = size
    extra["num_classes"] = 0
    return timm.create_model(name, pretrained, **extra).eval()


def pooled(model: Any, x: Tensor, middle: list[int]) -> Tensor:
    """A transformer's class token and mean patch token, or else what the head would read.

    After those come the mean patch tokens of any middle blocks.
    """
    if middle:
        maps, earlier = model.forward_intermediates(x, middle, norm=True, output_fmt="NLC")
    else:
        maps = model.forward_features(x)
        earlier = []
    has_class_token = getattr(model, "cls_token", None) is not None
    has_tokens = has_class_token and hasattr(model, "num_prefix_tokens")
    if not (has_tokens and torch.is_tensor(maps) and maps.ndim == 3):
        return torch.as_tensor(model.forward_head(maps, pre_logits=True))
    patches = [maps[:, model.num_prefix_tokens :], *earlier]
    return torch.cat([maps[:, 0], *(own.mean(1) for own in patches)], dim=1)


def describe(name: str, size: int, file: str | None = None) -> Network:
    """A timm model's pretrained weights, fitted to this size, with all that using them needs."""
    import timm

    arguments: dict[str, Any] = {}
    weights: dict[str, Any] = {"pretrained_cfg_overlay": {"file": file}} if file else {}
    source, repository = timm.models.parse_model_name(name)
    if source == "hf-hub":  # under its architecture's name, it can be rebuilt with no network
        config, name, arguments = timm.models.load_model_config_from_hf(repository)
        weights = {"pretrained_cfg": config}
    model = create(name, size, True, **arguments, **weights)

    middle = []
    if isinstance(model, timm.models.VisionTransformer) and model.cls_token is not None:
        depth = len(model.blocks)
        middle = [depth // 3 - 1, 2 * depth // 3 - 1] if depth >= 3 else []
    try:
        with torch.no_grad():
            pooled(model, torch.zeros(1, 3, size, size), middle)
    except (RuntimeError, AssertionError) as error:
        raise Refusal(f"{name} cannot take images of {size} px: give another --size") from error
    network = {"name": name, "arguments": arguments, "middle": middle}
    scaling = {key: list(model.pretrained_cfg[key]) for key in ["mean", "std"]}
    return network | scaling | {"state": dict(model.state_dict())}


def as_network(weights: dict[str, Any], any_orientation: bool) -> Network:
    """From what describe gives, or from the state of a ResNet18's body."""
    if "name" in weights:
        return weights
    return {"state": weights, "turns": 4 if any_orientation else 1}


class Extractor:
    def __init__(self, network: Network, size: int, channels: int, device: torch.device) -> None:
        self.network, self.size, self.device = network, size, device
        if "name" in network:
            self.model = create(network["name"], size, **network.get("arguments", {}))
            self.model.load_state_dict(network["state"])
        else:
            self.model = common.ResNet18(1, channels, slim=False, levels=LEVELS)
            self.model.head = nn.Identity()
            self.model.body.load_state_dict(network["state"])
        self.model.to(device).eval()

    def batch(self, x: Tensor) -> Tensor:
        if "name" not in self.network:
            turns = [self.model(x.rot90(turn, (2, 3))) for turn in range(self.network["turns"])]
            return torch.stack(turns).mean(0)
        mean = x.new_tensor(self.network["mean"])[:, None, None]
        std = x.new_tensor(self.network["std"])[:, None, None]
        return pooled(self.model, (x - mean) / std, self.network.get("middle", []))

    @torch.no_grad()
    def __call__(self, count: int, read: Any) -> Tensor:
        """float16 (count, D) on the CPU. read(rows) gives a slice of the uint8 images."""
        features = torch.empty(0)
        starts = range(0, count, BATCH)
        mixed = "name" in self.network and common.uses_bfloat16(self.device, self.size)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=mixed):  # casts weights once
            for start in tqdm(starts, "features", leave=False, unit="batch", disable=None):
                rows = slice(start, start + BATCH)
                part = self.batch(common.to_float(torch.as_tensor(read(rows)).to(self.device)))
                if not start:
                    features = torch.empty(count, part.shape[1], dtype=torch.float16)
                features[rows] = part.float().clamp(-6e4, 6e4).cpu()
        return features
