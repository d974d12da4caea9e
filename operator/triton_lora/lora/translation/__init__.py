"""Turns modules as a trainer names and arranges them into modules as the base stores them.

`layouts` needs only the adapter's file. These also need the base's class, shapes and config.
"""
