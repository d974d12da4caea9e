"""Turns the value of a Secret into text."""


def secret_text(data: bytes) -> str:
    """Drops the byte order mark and the line break that editors and `echo` add."""
    return data.decode("utf-8-sig", errors="replace").strip()
