"""Rebuild a head of linear and normalization layers. Its other layers have no weights."""

import re
from itertools import pairwise, product
from typing import Any, NamedTuple

from mlat.errors import create_unknown_error, format_list
from mlat.models.custom_heads import ACTIVATIONS, POOLING_MODES
from mlat.models.loaders.head_layouts import HeadLayout
from mlat.models.loaders.importers import ImportOptions
from mlat.models.loaders.state_dicts import WeightMismatchError, Weights, create_key_error

LAYER_KINDS = {
    (2, "weight"): "linear",
    (2, "bias", "weight"): "linear",
    (1, "bias", "weight"): "layer-norm",
    (1, "bias", "running_mean", "running_var", "weight"): "batch-norm",
}
# ASL's Open Images model has two linear layers with no activation between them.
ASL_BOTTLENECK_SUFFIX = "embedding_generator.0"


class _Layer(NamedTuple):
    name: str
    kind: str
    weights: Weights

    @property
    def input_width(self) -> int:
        return self.weights["weight"].shape[-1]

    @property
    def output_width(self) -> int:
        return len(self.weights["weight"])

    def describe_layer(self) -> list[Any]:
        if self.kind == "linear":
            return [self.kind, self.input_width, self.output_width, "bias" in self.weights]
        return [self.kind, self.input_width]


def _parse_layers(weights: Weights) -> list[_Layer]:
    """Return the layers in the checkpoint's order, and numbered siblings in numerical order."""
    groups: dict[str, Weights] = {}
    for key, tensor in weights.items():
        name, _, parameter = key.rpartition(".")
        groups.setdefault(name, {})[parameter] = tensor
    layers, unexpected_keys = [], []
    for name, group in groups.items():
        dimension_count = group["weight"].ndim if "weight" in group else 0
        if kind := LAYER_KINDS.get((dimension_count, *sorted(group))):
            layers.append(_Layer(name, kind, group))
        else:
            unexpected_keys += [f"{name}.{parameter}".lstrip(".") for parameter in group]
    if unexpected_keys:
        raise create_key_error([], unexpected_keys)
    stems = [re.sub(r"\d+$", "", layer.name) for layer in layers]
    if len(set(stems)) == 1:
        layers.sort(key=lambda layer: int(layer.name.removeprefix(stems[0]) or 0))
    return layers


def _are_adjacent(first: _Layer, second: _Layer) -> bool | None:
    """Return whether no module lies between two layers, or None if they share no nn.Sequential."""
    (parent, _, index), (other_parent, _, other_index) = (
        layer.name.rpartition(".") for layer in (first, second)
    )
    if parent != other_parent or not (index.isdecimal() and other_index.isdecimal()):
        return None
    return int(other_index) == int(index) + 1


def _find_activation_indices(layers: list[_Layer]) -> list[int]:
    """Return the indices of the layers that an activation may follow: one per hidden layer."""
    linear_indices = [index for index, layer in enumerate(layers) if layer.kind == "linear"]
    activation_indices = []
    for start, stop in pairwise(linear_indices):
        adjacency = [_are_adjacent(*pair) for pair in pairwise(layers[start : stop + 1])]
        if None in adjacency and len(adjacency) > 1:
            raise WeightMismatchError(
                f"it does not record whether an activation precedes or follows "
                f'{layers[start + 1].name}. Use `model="package.module:function"`.'
            )
        if not layers[start].name.endswith(ASL_BOTTLENECK_SUFFIX):
            gaps = [start + offset for offset, value in enumerate(adjacency) if not value]
            activation_indices += gaps[:1]
    return activation_indices


def _list_choices(parameter: str, value: str | None, choices: list[str]) -> list[str]:
    if value is not None and value not in choices:
        raise create_unknown_error(f"`{parameter}`", value, choices)
    return choices if value is None else [value]


def convert_mlp_head(
    weights: Weights, feature_map_width: int | None, options: ImportOptions
) -> HeadLayout:
    """Return the head with `weights`, in one variant per possible activation and pooling.

    Args:
        weights: The weights that are not the backbone's.
        feature_map_width: The backbone's, if its pooling is unknown, and otherwise None.
        options: `head_activation` and `head_pooling` select a variant.
    """
    layers = _parse_layers(weights)
    names = format_list((layer.name for layer in layers), 8)
    is_chain = all(first.output_width == second.input_width for first, second in pairwise(layers))
    if not is_chain or not any(layer.kind == "linear" for layer in layers):
        raise WeightMismatchError(
            f"its layers outside the backbone ({names or 'none'}) don't form one classifier. "
            'Check `backbone`; for a custom network, use `model="package.module:function"`.'
        )
    activation_indices = _find_activation_indices(layers)
    choices: dict[str, list[str]] = {}
    if activation_indices:
        choices["head_activation"] = _list_choices(
            "head_activation", options.head_activation, list(ACTIVATIONS)
        )
    if feature_map_width == layers[0].input_width:
        choices["head_pooling"] = _list_choices(
            "head_pooling", options.head_pooling, list(POOLING_MODES)
        )
    # fastai concatenates the maximum and the average, which doubles the width.
    default_pooling = "flatten" if feature_map_width is None else "concatenated"
    variants = {}
    head_weights: Weights = {}
    for values in product(*choices.values()):
        selected = dict(zip(choices, values, strict=True))
        descriptions: list[list[Any]] = [[selected.get("head_pooling", default_pooling)]]
        for index, layer in enumerate(layers):
            head_weights |= {
                f"{len(descriptions)}.{key}": tensor for key, tensor in layer.weights.items()
            }
            descriptions.append(layer.describe_layer())
            if index in activation_indices:
                descriptions.append([selected["head_activation"]])
        variants[", ".join(f'`{key}="{value}"`' for key, value in selected.items())] = descriptions
    assumptions = [f"an activation follows {layers[index].name}" for index in activation_indices]
    if "head_pooling" not in choices:
        pooling = "the backbone's" if feature_map_width is None else "fastai's maximum and average"
        assumptions.append(f"the pooling is {pooling}")
    missing_options = [
        f"`{name}` ({', '.join(values)})" for name, values in choices.items() if len(values) > 1
    ]
    return HeadLayout(
        variants,
        head_weights,
        layers[-1].output_width,
        f"The head is {names}. Assumed: {'; '.join([*assumptions, 'any other layer'])} without "
        "weights is dropout or a final sigmoid.",
        is_spatial=feature_map_width is not None,
        ambiguity_message=f"A checkpoint does not record its head's layers without weights. Give "
        f"{' and '.join(missing_options)}."
        if missing_options
        else "",
        used_options=set(choices),
    )
