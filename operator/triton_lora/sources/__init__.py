"""Fetches the files of an address that a build needs, and computes the digest that names them.

Importing this is cheap: the client of each scheme loads when an address needs it.
"""

from triton_lora.sources.fetching import Fetched, fetch
from triton_lora.sources.local import local_copy
from triton_lora.sources.origin import Access, Kind

__all__ = ["Access", "Fetched", "Kind", "fetch", "local_copy"]
