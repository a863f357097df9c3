"""Tables that are safe to open in a spreadsheet."""

import re
from pathlib import Path

import pandas as pd

from prefect_training.reporting.files import replacing

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # Also in full width.
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def write_csv(frame: pd.DataFrame, path: str | Path) -> Path:
    """Write `frame` whole, without its index. Text that would run as a formula gets a leading apostrophe."""
    safe = frame.copy()
    has_return = any("\r" in str(name) for name in frame.columns)
    for position, dtype in enumerate(frame.dtypes):
        cells = [] if pd.api.types.is_numeric_dtype(dtype) else frame.iloc[:, position].tolist()
        texts = {cell for cell in cells if isinstance(cell, str)}
        has_return |= any("\r" in text for text in texts)
        if any(map(_looks_like_formula, texts)):
            safe.isetitem(position, pd.array(list(map(_as_text, cells)), dtype=object))
    safe.columns = pd.Index([_as_text(name) for name in frame.columns])
    with replacing(Path(path)) as draft:
        # The csv module may quote a carriage return only if it is part of the line ending.
        safe.to_csv(draft, index=False, encoding="utf-8", lineterminator="\r\n" if has_return else None)
    return Path(path)


def original_text(cell: str) -> str:
    """Take off the apostrophe that `write_csv` added."""
    return cell[1:] if cell.startswith("'") and _looks_like_formula(cell[1:]) else cell


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _looks_like_formula(cell) else cell


def _looks_like_formula(text: str) -> bool:
    return bool(_FORMULA.match(text.lstrip("'"))) and not _NUMBER.fullmatch(text)
