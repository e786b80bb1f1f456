"""For `python -m mlat` and `torchrun -m mlat`."""

from mlat.commands.main import main  # type: ignore[import-not-found]

raise SystemExit(main())
