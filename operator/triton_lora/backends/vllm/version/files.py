"""The files in the version folders of the engine and of its adapters."""

from typing import Final

CHECKPOINT_FOLDER = "checkpoint"
ADAPTER_FOLDER = "adapter"
"""A PEFT folder. The engine's own changes nothing, and stands for the bare base."""
SETTINGS_FILE: Final = "engine.json"
SETTINGS_FORMAT = 1
