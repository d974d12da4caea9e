"""Predicts what the operator would do with a change, by running its own decisions.

`predict` in `namespace.py` is the entry. The other modules answer for what the operator would wait
for: `sources.py` for snapshot and inspect Jobs, `builds.py` for export and build Jobs, and
`adapter.py` for the actions on pods.
"""
