"""Turns modules as a trainer names and arranges them into modules as the base stores them.

`layouts` reads a file by itself. What is here also needs the base: its class, shapes and config.
"""
