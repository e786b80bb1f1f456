"""Option types that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

RunFiles = Annotated[
    list[Path] | None,
    Argument(metavar="[RUNS]...", help="Run files. [default: a pipe, else adv.h5]"),
]

Force = Annotated[bool, Option("--force", help="Replace an existing output.")]

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]

OutputFile = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")]

OutputPath = Annotated[
    Path | None,
    Option(
        "--output", "-o", metavar="PATH", help="An .h5 file, or a directory for several results."
    ),
]

ModelName = Annotated[
    str | None,
    Option(
        "--model",
        metavar="MODEL",
        help="A model file, or package.module:function. [default: model.safetensors]",
    ),
]

Data = Annotated[
    list[str] | None,
    Option(
        "--data",
        metavar="PATH",
        help="A dataset's file or directory, or shapes. Repeat it to merge datasets.",
    ),
]

Split = Annotated[
    str | None, Option(metavar="NAME", help="train, val or test. [default: test, else val]")
]

Labels = Annotated[
    str | None,
    Option(
        metavar="A,B|FILE",
        help="The outputs' names in order: comma-separated, or a file with one per line.",
    ),
]

Size = Annotated[str | None, Option(metavar="N|HxW", help="The model's input size in pixels.")]

ModelOutput = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="What the model returns: logits or probabilities. [default: detected]",
    ),
]

Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")]

Precision = Annotated[
    str, Option(metavar="NAME", help="fp32, bf16, or auto: bf16 where the hardware has it.")
]

GradientPrecision = Annotated[
    str, Option(metavar="NAME", help="Of gradients: fp32, bf16, int8, or auto for the fastest.")
]

BatchSize = Annotated[int | None, Option(metavar="N", help="Images per batch.")]
StraightThrough = Annotated[
    bool | None,
    Option(
        "--straight-through/--no-straight-through",
        help="Use the identity as the gradient of steps that have none. [default: where needed]",
    ),
]
EotDraws = Annotated[
    int | None,
    Option(metavar="N", help="Average each gradient over N draws. [default: 4 if stochastic]"),
]
QueryFallback = Annotated[
    bool | None,
    Option(
        "--query-fallback/--no-query-fallback",
        help="Attack failures again, with queries. [default: where no gradient helps]",
    ),
]
