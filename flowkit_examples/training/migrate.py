"""All that knows an older format: stored settings and weights are brought up to date as they load.

A step goes by what is missing, not by the stamp, since resuming stamps a run with today's format.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

FORMAT_VERSION = 3

Config = dict[str, Any]
Weights = dict[str, Tensor]

# What format 1 meant by the video settings that it did not store.
_VIDEO_1 = {
    **{"warp": "centroid", "sound_autoencoder": True, "true_colours": False, "augment": False},
    **{"look": "shuffle", "shift": True, "whiten": False, "static_kl": 1.0, "dynamic_kl": 1.0},
    **{"autoencoder_rate": 0.25, "take": 1, "validation": 0.0},
}


def settings(config: Config, stored_weights: Callable[[], Weights]) -> Config:
    """Update ``config.json``'s content. ``stored_weights`` reads the run's, as they were saved."""
    match config["application"]:
        case "video" if "codec" not in config["model"]["recipe"]:
            _video_settings(config, stored_weights)
        case "vitae" if not isinstance(config["model"]["model"], dict):
            _vitae_settings(config)
        case "align" if "model" not in config["model"]:
            _align_settings(config)
    return config


def weights(tensors: Weights) -> Weights:
    """Update a model's or a checkpoint's. Format 1's video had a locator, even if it was unused."""
    dropped = "centring.used" if _is_centred(tensors) else "centring."
    return {k.replace("centring.", ""): value for k, value in tensors.items() if dropped not in k}


def sides(stored: Config) -> Config:
    """Update ``split.json``'s content. Format 2 knew its items by their names alone."""
    return {"contents": {side: stored[side] for side in ("train", "validation", "test")}} | stored


def _video_settings(config: Config, stored_weights: Callable[[], Weights]) -> None:
    """Formats 1 and 2 had one recipe for every codec and model."""
    kind, flags = config["model"]["kind"], config["options"]
    old = _VIDEO_1 | config["model"]["recipe"]
    flags.pop("paper_loss")
    centred = old["warp"] == "centroid" and _is_centred(stored_weights())
    most_codec_steps, most_steps = (1500, 2400) if centred else (6500, 4800)

    def kept(names: str) -> Config:
        return {name: (flags | old)[name] for name in names.split()}

    codec = kept("latents augment autoencoder_steps autoencoder_batch_size")
    codec["most_steps"] = old.get("most_autoencoder_steps") or most_codec_steps
    codec["rate"] = old["autoencoder_rate"]
    if kind == "video" and not centred:
        warps = old["centre"] and old["warp"] == "learned"
        codec |= {"name": "autoencoder", "centre": warps, **kept("true_colours")}
    elif kind == "video" or (kind == "audio" and old["sound_autoencoder"]):
        codec["name"] = "centroid" if centred else "spectrum"
    else:
        codec = {"name": "standardizer"}

    model = kept("static hidden layers lstms blind_lstms memory")
    if old["model"] != "flow":
        model = {"name": old["model"], **kept("static hidden static_kl dynamic_kl")}
    elif old["look"] == "contrast":
        model |= {"name": "contrastive", **kept("noise blur evenness cycle")}
    elif old["shift"]:
        model |= {"name": "shuffled", **kept("noise beta agreement rhythm whiten")}
        model |= {"agreement": 0.0, "rhythm": False} if old["paper_loss"] else {}
    else:
        model |= {"name": "paper", **kept("beta")}
    training = {"most_steps": old.get("most_steps") or most_steps, "segment": old["take"]}
    config["model"]["recipe"] = {"codec": codec, "model": model, **training, **kept("validation")}


def _is_centred(tensors: Weights) -> bool:
    return any(value for key, value in tensors.items() if key.endswith("centring.used"))


def _vitae_settings(config: Config) -> None:
    """Formats 1 and 2 had one recipe for every model. Format 1 kept its pace among its flags."""
    old, flags = config["model"], config["options"]
    name, posed, map_steps = old.pop("model"), old.pop("posed", False), old.pop("map_steps", 0)
    usual = {"mnist": (10_000, 128), "dsprites": (4_000, 64), "bodies": (3_000, 64)}
    steps, batch_size = usual.get(config["data"]["kind"], (3_000, 32))
    recipe = {"steps": flags["steps"] or steps, "batch_size": flags["batch_size"] or batch_size}
    recipe |= {"learning_rate": flags["learning_rate"], "longest": 256, "validation": 0.0}
    recipe |= {key: old.pop(key) for key in (*recipe, "shape") if key in old}
    model = old | {"name": "photographs" if posed else name}
    if map_steps:
        model |= {"name": "map", "map_steps": map_steps}
    elif not name.endswith("vitae"):
        model = {"name": name, "rival": old}
    config["model"] = recipe | {"model": model}
    flags["map_steps"] = flags.get("map_steps") or None


def _align_settings(config: Config) -> None:
    """Formats 1 and 2 kept the model's settings and the loop's side by side."""
    old, names = config["model"], ("steps", "batch_size", "learning_rate")
    pace = {name: old.pop(name, config["options"][name]) for name in names}
    config["model"] = {"model": old, **pace}
