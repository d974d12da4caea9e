"""Versions of our own rules, so that a correction replaces what earlier releases stored."""

from triton_lora.api.recipe import Task

# Raise this when more files of a source are read, or when they are read differently. Stored
# bases and adapters then get the files that they lack.
SOURCE_RULES = 2

# Raise a task's number when its graph must give other answers or outputs. The number is in the
# keys of exports and artifacts, so they are made again and reach traffic by an ordinary rollout.
# A task that is not listed has never been corrected.
TASK_DEFINITIONS: dict[Task, int] = {
    "text-classification": 2,
    "token-classification": 2,
    "feature-extraction": 2,
    "sentence-embedding": 2,
    "causal-lm": 2,
    "image-classification": 2,
}

# Grows with each number above. A revision that was inspected under a lower one is inspected again.
INSPECTION_RULES = SOURCE_RULES + sum(TASK_DEFINITIONS.values())
