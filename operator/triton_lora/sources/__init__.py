"""From an address to a folder of the files that matter, and the digest that identifies them.

Importing this is cheap: the client of each scheme loads when an address needs it.
"""

from triton_lora.sources.access import Access
from triton_lora.sources.digest import digest_folder
from triton_lora.sources.fetching import Fetched, fetch
from triton_lora.sources.limits import Kind
from triton_lora.sources.local import local_copy

__all__ = ["Access", "Fetched", "Kind", "digest_folder", "fetch", "local_copy"]
