"""Amounts of memory, as Kubernetes users write them."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import Field

_UNITS = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_UNITS |= {"k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
SIZE_PATTERN = rf"^([0-9]{{1,6}}(\.[0-9]{{1,3}})?)({'|'.join(_UNITS)})$"

Size = Annotated[str, Field(pattern=SIZE_PATTERN)]


def parse_size(text: Size) -> int:
    match = re.match(SIZE_PATTERN, text)
    assert match, "the schema admits nothing else"
    return int(Decimal(match[1]) * _UNITS[match[3]])


def format_size(size: int) -> str:
    unit = next((each for each in ("Gi", "Mi") if size >= _UNITS[each]), "Ki")
    return f"{size / _UNITS[unit]:.1f}".removesuffix(".0") + unit
