"""Find a network's weights among a checkpoint's state dicts, and load them."""

import re

from torch import Tensor, nn

from mlat.errors import MlatError, format_list

# Keys of training state, which does not affect the logits.
TRAINING_ONLY = re.compile(
    r"(^|\.)(\w*(loss|criterion|metric)\w*|(pos|class)_weights?|n_averaged|AuxLogits|aux[12]"
    r"|num_batches_tracked)(\.|$)"
)


Weights = dict[str, Tensor]


class WeightMismatchError(MlatError):
    """A checkpoint does not match a network. The message is a clause to append to a sentence."""


class BackboneNotFoundError(WeightMismatchError):
    """No prefix of a checkpoint has most of a network's keys."""


def find_prefixes(weights: Weights, suffix: str) -> list[str]:
    """Return the prefixes, each empty or ending in a dot, under which `suffix` is a key."""
    return [key.removesuffix(suffix) for key in weights if f".{key}".endswith(f".{suffix}")]


def select_weights_by_prefix(weights: Weights, prefix: str) -> Weights:
    """Return the weights under `prefix`, without it in their keys."""
    return {
        key.removeprefix(prefix): tensor
        for key, tensor in weights.items()
        if key.startswith(prefix)
    }


def restrict_state_dicts(state_dicts: dict[str, Weights], prefix: str) -> dict[str, Weights]:
    """Return one state dict with the weights under `prefix`, which includes the outer keys."""
    flattened = {
        outer_prefix + key: tensor
        for outer_prefix, weights in state_dicts.items()
        for key, tensor in weights.items()
    }
    prefix = prefix.removesuffix(".") + "." if prefix else ""
    if weights := select_weights_by_prefix(flattened, prefix):
        return {prefix: weights}
    raise MlatError(f"No key starts with `prefix`, {prefix!r}: {format_list(flattened, 2)}.")


def select_network(state_dicts: dict[str, Weights], expected: Weights) -> tuple[Weights, Weights]:
    """Return the weights under the one prefix that has most `expected` keys, and those outside."""
    required_keys = list(drop_training_state(expected))
    networks = {}
    for outer_prefix, weights in state_dicts.items():
        # Inner blocks repeat names such as conv1.weight, so one key does not identify a network.
        prefixes = [
            prefix
            for prefix in find_prefixes(weights, required_keys[0])
            if 2 * sum(prefix + key in weights for key in required_keys) > len(required_keys)
        ]
        for prefix in prefixes:
            others = {key: value for key, value in weights.items() if not key.startswith(prefix)}
            networks[outer_prefix + prefix] = select_weights_by_prefix(weights, prefix), others
    if not networks:
        keys = max(state_dicts.values(), key=len)
        raise BackboneNotFoundError(
            f"it has {format_list(keys, 2)}, but lacks most of {format_list(required_keys, 2)}. "
            'Check `backbone`; for a custom network, use `model="package.module:function"`.'
        )
    if len(networks) > 1:
        paths = [name.removesuffix(".").split(".") for name in networks]
        # `model` and `ema`, not `model.encoder` and `ema.encoder`, so that the heads are included.
        while all(len(path) > 1 and path[-1] == paths[0][-1] for path in paths):
            paths = [path[:-1] for path in paths]
        names = format_list(repr(".".join(path)) for path in paths)
        raise WeightMismatchError(f"it holds several networks. Choose one with `prefix`: {names}.")
    return next(iter(networks.values()))


def drop_training_state(weights: Weights) -> Weights:
    """Return `weights` without the keys that match `TRAINING_ONLY`."""
    return {key: tensor for key, tensor in weights.items() if not TRAINING_ONLY.search(key)}


def create_key_error(missing_keys: list[str], unexpected_keys: list[str]) -> WeightMismatchError:
    """Return the error that lists the mismatched keys."""
    descriptions = [
        f"{kind} weights {format_list(keys, 3)}"
        for kind, keys in (("missing", missing_keys), ("unexpected", unexpected_keys))
        if keys
    ]
    return WeightMismatchError(
        f"{'; '.join(descriptions)}. Check `backbone`; for a custom network, use "
        '`model="package.module:function"`.'
    )


def load_weights(network: nn.Module, weights: Weights) -> None:
    """Load all weights of `network` in place, and raise `WeightMismatchError` on any mismatch."""
    expected = network.state_dict()
    missing_keys = [key for key in drop_training_state(expected) if key not in weights]
    unexpected_keys = [key for key in drop_training_state(weights) if key not in expected]
    if missing_keys or unexpected_keys:
        raise create_key_error(missing_keys, unexpected_keys)
    weights = {key: tensor for key, tensor in weights.items() if key in expected}
    for key, tensor in weights.items():
        if tensor.shape != expected[key].shape:
            raise WeightMismatchError(
                f"{key} has shape {tuple(tensor.shape)}, not {tuple(expected[key].shape)}. "
                "Check `backbone` and `size`, and that `labels` names every output."
            )
    network.load_state_dict(weights, strict=False)
