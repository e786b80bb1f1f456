"""Terminal output. Notes and progress go to stderr, and results to stdout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.columns import Columns
from rich.console import Console

from mlat.progress import Watcher
from mlat.report.renderers.json import format_json
from mlat.report.renderers.terminal import create_console, print_tables

from .flags import format_flags
from .torchrun import is_worker_process

__all__ = [
    "TERMINAL",
    "create_console",
    "print_json",
    "print_message",
    "print_scores",
    "print_tables",
]


def print_scores(scores: dict[str, Any], console: Console) -> None:
    from mlat.report.views.formatting import format_score  # This module imports NumPy and h5py.

    width = min(30, max(map(len, scores["ap"])))
    has_auroc = "auroc" in scores  # Older model files store no AUROC.
    columns = [scores["ap"], scores["auroc"]] if has_auroc else [scores["ap"]]
    cells = [
        f"{label:<{width}}" + "".join(f" {format_score(column[label]):>5}" for column in columns)
        for label in scores["ap"]
    ]
    title = "AP (all points) and AUROC" if has_auroc else "AP (all points)"
    mean_auroc = f"   mean AUROC {format_score(scores['mean_auroc'])}" if has_auroc else ""
    console.print(
        f"{title} on {scores['images']:,} {scores['split']} images of {scores['data']}",
        style="bold",
    )
    console.print(Columns(cells, padding=(0, 3), column_first=True))
    console.print(
        f"mAP {format_score(scores['map'])}{mean_auroc}\n"
        f"micro F1 {format_score(scores['micro_f1'])}   "
        f"macro F1 {format_score(scores['macro_f1'])}   "
        f"exact match {format_score(scores['exact_match'])}",
        style="bold",
    )


def print_message(text: str, style: str | None = None) -> None:
    create_console().print(text, style=style, soft_wrap=True)


def print_json(value: object) -> None:
    print(format_json(value))


class Terminal(Watcher):
    """Prints notes and progress to stderr."""

    @property
    def is_silent(self) -> bool:
        return is_worker_process()

    def note(self, text: str) -> None:
        if not self.is_silent:
            print_message(format_flags(text))

    @contextmanager
    def task(self, description: str, total: int) -> Iterator[Callable[[int], None]]:
        from rich import progress

        console = create_console()
        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            redirect_stdout=False,
            transient=True,
            refresh_per_second=4,
            disable=self.is_silent or not console.is_terminal,
        ) as bar:
            task = bar.add_task(description, total=total)
            yield lambda step_count: bar.advance(task, step_count)


TERMINAL = Terminal()
