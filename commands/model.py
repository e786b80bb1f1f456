"""The `mlat model` commands."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from mlat.artifacts.default_paths import DEFAULT_MODEL
from mlat.artifacts.model_file import read_card
from mlat.data.preprocessing import describe_preprocessing
from mlat.data.source import DataSource
from mlat.errors import MlatError, format_list
from mlat.training.adversarial.formatting import format_validation_scores

from .console import TERMINAL, create_console, print_json, print_scores
from .options import common
from .options.data import add_data_options
from .options.parsing import (
    parse_data_sources,
    parse_labels,
    parse_model_source,
    parse_numbers,
    parse_size,
)
from .options.preprocessing import add_preprocessing_options
from .pipes import print_paths

app = Typer(help="Import, inspect and score models.", no_args_is_help=True)


ModelArgument = Annotated[str | None, Argument(metavar="[MODEL]", help="The same as --model.")]


def _describe_hardening(record: Any) -> str:
    """Return the budget and the history in a model card's `adversarial` record, if it has one."""
    from mlat.report.views.formatting import format_budget  # This module imports NumPy and h5py.

    if record is None:
        return ""
    try:
        budget = format_budget(record)
        lines = [f"{budget}, clean weight {record['clean_weight']:g}"]
        lines += [
            f"epoch {epoch}: {format_validation_scores(scores)}"
            for epoch, scores in enumerate(record["history"], 1)
        ]
        if collapse := record["collapse"]:
            lines.append(f"rolled back after a collapse in epoch {collapse['epoch']}, then PGD")
    except (LookupError, TypeError, ValueError):
        return "damaged record"
    return "\n".join(lines)


def _select_model_argument(argument: str | None, option: str | None) -> str:
    if argument and option:
        raise MlatError(f"Two models are named, {argument} and {option}. Give one.")
    return argument or option or DEFAULT_MODEL


@app.command("import")
@add_data_options
@add_preprocessing_options
def import_model(
    source: Annotated[
        str,
        Argument(
            metavar="SOURCE",
            help="A checkpoint, an ONNX file, or a timm or transformers directory or Hub name.",
        ),
    ],
    *,
    backbone: Annotated[
        str | None,
        Option(metavar="NAME", help="The timm or torchvision network that the weights fit."),
    ] = None,
    data: common.Data = None,
    labels: common.Labels = None,
    size: common.Size = None,
    preprocessing: dict[str, Any],
    mean: Annotated[
        str | None,
        Option(metavar="R,G,B", help="Subtracted from the pixels. [default: the model's]"),
    ] = None,
    std: Annotated[
        str | None,
        Option(metavar="R,G,B", help="Divides the pixels after --mean. [default: the model's]"),
    ] = None,
    transform_input: Annotated[
        bool | None,
        Option(
            "--transform-input/--no-transform-input",
            help="torchvision's option of GoogLeNet and Inception v3. "
            "[default: what scores best on --data, else on]",
        ),
    ] = None,
    thresholds: Annotated[
        str | None,
        Option(
            metavar="P,...",
            help="One probability, or one for each label. "
            "[default: the checkpoint's, else 0.5; for a zero-shot model, fitted on --data]",
        ),
    ] = None,
    prompt: Annotated[
        str | None,
        Option(
            metavar="TEXT",
            help="A zero-shot model's text for each label. [default: This is a photo of {}.]",
        ),
    ] = None,
    model_output: common.ModelOutput = None,
    limit: Annotated[
        int | None,
        Option(metavar="N", help="Images to score on, and to fit on. [default: all, and 1000]"),
    ] = None,
    prefix: Annotated[
        str | None,
        Option(metavar="KEY", help="The network's key prefix, in a checkpoint that has several."),
    ] = None,
    word_vectors: Annotated[
        Path | None, Option(metavar="FILE", help="ML-GCN's word vectors: .pkl or .npy.")
    ] = None,
    csra_lambda: Annotated[
        float | None, Option(metavar="X", help="CSRA's lambda. [default: from the file's name]")
    ] = None,
    head_activation: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="An MLP head's: relu, gelu, silu, leaky-relu, hardswish, tanh or none. "
            "[default: what scores clearly best on --data]",
        ),
    ] = None,
    head_pooling: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="average or max, for a ResNet in an nn.Sequential. "
            "[default: what scores clearly best on --data]",
        ),
    ] = None,
    device: common.Device = "auto",
    output: common.OutputFile = Path(DEFAULT_MODEL),
    force: common.Force = False,
    data_options: DataSource,
) -> None:
    """Make a model file from your weights, and score it on --data.

    \b
    mlat model import ckpt.pth --backbone resnet18 --size 224 --data VOCdevkit/VOC2007
    """
    from mlat.pipeline import import_model

    model = import_model.import_model(
        source,
        backbone=backbone,
        data=parse_data_sources(data, data_options),
        labels=parse_labels(labels),
        size=parse_size(size),
        mean=parse_numbers("--mean", mean),
        std=parse_numbers("--std", std),
        thresholds=parse_numbers("--thresholds", thresholds),
        prompt=prompt,
        model_output=model_output,
        limit=limit,
        prefix=prefix,
        word_vectors=word_vectors,
        csra_lambda=csra_lambda,
        head_activation=head_activation,
        head_pooling=head_pooling,
        transform_input=transform_input,
        device=device,
        output=output,
        force=force,
        watch=TERMINAL,
        **preprocessing,
    )
    if model.card.metrics:
        print_scores(model.card.metrics, create_console())
    print_paths([output])


@app.command("info")
def show_info(
    path: ModelArgument = None, model: common.ModelName = None, json: common.Json = False
) -> None:
    """Show a model file's metadata.

    \b
    mlat model info model.safetensors
    """
    from rich.table import Column, Table

    card = read_card(Path(_select_model_argument(path, model)))
    if json:
        print_json(asdict(card))
        return
    thresholds = [
        f"{name} {value:.3g}" for name, value in zip(card.outputs, card.thresholds, strict=True)
    ]
    properties = {
        "arch": card.arch,
        "backbone": card.backbone,
        "input": describe_preprocessing(card.size, card.preprocessing),
        "mean": format_list(card.mean),
        "deviation": format_list(card.std),
        "labels": format_list(card.labels, 100),
        "abstract": format_list(card.abstract, 100),
        "graph": f"{len(card.graph)} nodes" if card.graph else "",
        "thresholds": f"{card.thresholds[0]:g}"
        if len(set(card.thresholds)) == 1
        else format_list(thresholds, 100),
        "data": format_list(source["path"] for source in card.data),
        "training": format_list(
            (
                f"{name}={value}"
                for name, value in card.training.items()
                if value is not None and name != "adversarial"
            ),
            100,
        ),
        "hardening": _describe_hardening(card.training.get("adversarial")),
    }
    grid = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    for name, value in properties.items():
        grid.add_row(name, value or "none")
    console = create_console(stderr=False)
    console.print(grid)
    if card.metrics:
        console.print()
        print_scores(card.metrics, console)


@app.command("eval")
@add_data_options
@add_preprocessing_options
def evaluate_model(
    path: ModelArgument = None,
    *,
    model: common.ModelName = None,
    data: common.Data = None,
    split: common.Split = None,
    labels: common.Labels = None,
    size: common.Size = None,
    model_output: common.ModelOutput = None,
    preprocessing: dict[str, Any],
    device: common.Device = "auto",
    json: common.Json = False,
    data_options: DataSource,
) -> None:
    """Score a model on a data set, with labels matched by name.

    \b
    mlat model eval model.safetensors --data instances_val2017.json
    """
    from mlat.pipeline import evaluate as evaluation

    source = parse_model_source(
        _select_model_argument(path, model), labels, size, model_output, preprocessing
    )
    sources = parse_data_sources(data, data_options)
    scores = evaluation.evaluate(source, sources, split, device=device, watch=TERMINAL)
    if json:
        print_json(scores)
    else:
        print_scores(scores, create_console(stderr=False))
