"""Parse binary label values, such as 0 and 1, TRUE and FALSE, or x and blank."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlat.data.label_matrix import ABSENT, IGNORED, PRESENT
from mlat.errors import MlatError
from mlat.typing import GroundTruth

ZERO, ONE, MINUS_ONE, BLANK, UNKNOWN = range(5)
# The codes of symbols whose value depends on the rest of the table.
CHECK, CROSS, DASH = range(5, 8)
CODES_BY_SYMBOL = {
    **dict.fromkeys("✓✔✅☑+", CHECK),
    **dict.fromkeys("x\N{MULTIPLICATION SIGN}", CROSS),
    **dict.fromkeys("-\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}", DASH),
}
UNKNOWN_WORDS = {"na", "n/a", "#n/a", "nan", "<na>", "null", "?", "-"}
# Excel localizes TRUE and FALSE.
CODES_BY_WORD = {
    **dict.fromkeys(["true", "yes", "y", "wahr", "vrai", "verdadero", "истина"], ONE),
    **dict.fromkeys(["false", "no", "n", "falsch", "faux", "falso", "ложь", *"✗✘❌☐"], ZERO),
    **dict.fromkeys(UNKNOWN_WORDS, UNKNOWN),
    **{symbol: UNKNOWN if code == DASH else ONE for symbol, code in CODES_BY_SYMBOL.items()},
    "": BLANK,
}
BLANK_VALUES = {"absent": ABSENT, "unknown": IGNORED}

CODES_BY_NUMBER = {0.0: ZERO, 1.0: ONE, -1.0: MINUS_ONE}


def _normalize_cell(cell: str) -> str:
    return cell.strip().lower().removesuffix("\N{VARIATION SELECTOR-16}")


def parse_binary_value(cell: str) -> int | None:
    """Return ZERO, ONE, MINUS_ONE, BLANK or UNKNOWN for `cell`, or None if it is not binary."""
    word = _normalize_cell(cell)
    if word in CODES_BY_WORD:
        return CODES_BY_WORD[word]
    try:
        return CODES_BY_NUMBER.get(float(word.replace(",", ".").replace("\N{MINUS SIGN}", "-")))
    except ValueError:
        return None


class InvalidBinaryValueError(Exception):
    """`cell` is not a recognized spelling of 0, 1, -1 or unknown."""

    def __init__(self, cell: str) -> None:
        self.cell = cell


class BinaryValueParser(dict[str, int]):
    """Maps cells to codes for `decode_binary_values`, at one dictionary lookup per cell."""

    def __missing__(self, cell: str) -> int:
        if (code := parse_binary_value(cell)) is None:
            raise InvalidBinaryValueError(cell)
        return self.setdefault(cell, CODES_BY_SYMBOL.get(_normalize_cell(cell), code))

    def parse_row(self, cells: Sequence[str]) -> bytes:
        """Return one code per cell, or raise InvalidBinaryValueError."""
        return bytes(map(self.__getitem__, cells))


def _resolve_symbols(path: Path, codes: bytes) -> bytes:
    """Replace CHECK, CROSS and DASH in `codes` with the codes that they stand for."""
    if CROSS in codes and (CHECK in codes or (ONE in codes and BLANK not in codes)):
        raise MlatError(
            f"{path} has x as well as another mark for present, so x could mean present, absent "
            "or unknown. Replace it with 1, 0 or NaN."
        )
    # A dash is the negative of a table that has no other, as in Excel's accounting format.
    dash_code = UNKNOWN if ZERO in codes or MINUS_ONE in codes else ZERO
    table = bytes.maketrans(bytes([CHECK, CROSS, DASH]), bytes([ONE, ONE, dash_code]))
    return codes.translate(table)


def decode_binary_values(
    path: Path, rows: Sequence[bytes], unknown_value: str | None, blank_cells: str | None = None
) -> tuple[GroundTruth, list[str]]:
    """Convert `rows` of codes to int8[rows, columns] ground truth, and return it with notes.

    The value of a code depends on which codes occur in the whole table. `unknown_value` and
    `blank_cells` resolve the ambiguous combinations.
    """
    codes = _resolve_symbols(path, b"".join(rows))
    has_zero, has_minus_one = ZERO in codes, MINUS_ONE in codes
    if unknown_value not in (None, "-1", "0"):
        raise MlatError(f"`unknown_value` is {unknown_value!r}; it must be -1 or 0.")
    if blank_cells not in (None, *BLANK_VALUES):
        raise MlatError(f"`blank_cells` is {blank_cells!r}; it must be absent or unknown.")
    has_blank = BLANK in codes
    has_other_absent = has_zero or (has_blank and blank_cells == "absent")
    if has_other_absent and has_minus_one and unknown_value is None:
        raise MlatError(
            f"{path} has -1, 0 and 1, so either -1 or 0 could mean absent. "
            'Specify which means unknown with `unknown_value="-1"` or `unknown_value="0"`.'
        )
    has_explicit_absent = (has_zero and unknown_value != "0") or (
        has_minus_one and unknown_value != "-1"
    )
    if has_blank and has_explicit_absent and blank_cells is None:
        raise MlatError(
            f"{path} has {codes.count(BLANK):,} blank cell(s) as well as explicit negatives. "
            'Pass `blank_cells="absent"` (as in CheXpert) or `blank_cells="unknown"`.'
        )
    values_by_code = {
        ZERO: IGNORED if unknown_value == "0" else ABSENT,
        ONE: PRESENT,
        MINUS_ONE: IGNORED if unknown_value == "-1" else ABSENT,
        BLANK: BLANK_VALUES[blank_cells or "absent"],
        UNKNOWN: IGNORED,
    }
    table = np.array([values_by_code[code] for code in sorted(values_by_code)], dtype=np.int8)
    translated = bytearray(codes.translate(table.tobytes().ljust(256)))
    ground_truth = np.frombuffer(translated, dtype=np.int8).reshape(len(rows), -1)
    unknown_count = np.count_nonzero(ground_truth == IGNORED)
    note = (
        f"{unknown_count:,} blank or unknown value(s) in {path.name} are not in the loss or scores."
    )
    return ground_truth, [note] if unknown_count else []
