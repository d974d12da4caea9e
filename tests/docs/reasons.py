"""Finds in the source every reason that can reach a condition, a status or an Event."""

import ast
import re
from collections import defaultdict

from tests.docs.pages import ROOT

SOURCE = ROOT / "operator" / "triton_lora"
# Their failures end a command, which prints the message and no reason.
_COMMANDS = (
    *("cli", "diffusers", "export", "plugin", "sandbox"),
    *("kube/kubeconfig.py", "store/gc/manual.py"),
)
_OF_COMMANDS = {"OutputExists"}
WORD = re.compile(r"(?:[A-Z][a-z0-9]+)+")


def nodes():
    for path in SOURCE.rglob("*.py"):
        if not any(path.is_relative_to(SOURCE / each) for each in _COMMANDS):
            yield from ast.walk(ast.parse(path.read_text()))


def reasons(nodes):
    return set(_named(nodes)) - _OF_COMMANDS


def _named(nodes):
    """What is passed or assigned as `reason`, and each word that is paired with a message."""
    places = _places_of_reason(nodes)
    for node in nodes:
        match node:
            case ast.Call(func=ast.Name(name) | ast.Attribute(attr=name)):
                for place in places[name]:
                    yield from _words(*node.args[place : place + 1])
            case ast.keyword("reason", value) | ast.Assign([ast.Name("reason")], value):
                yield from _words(value)
            case ast.Assign([ast.Name(name)], ast.Constant(str(text))) if _spells(name, text):
                yield from _words(node.value)
            case ast.Tuple([first, ast.JoinedStr()]):
                yield from _words(first)
            case ast.Tuple([first, ast.Constant(str(message))]) if " " in message:
                yield from _words(first)


def _spells(constant, text):
    """As in `POD_TAKEN = "PodTaken"`."""
    return "_" in constant and constant.title().replace("_", "") == text


def _places_of_reason(nodes):
    """By the name of a function or a class."""
    places = defaultdict(set)

    def note(name, parameters):
        if "reason" in parameters:
            places[name].add([each for each in parameters if each != "self"].index("reason"))

    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            note(node.name, [each.arg for each in node.args.args])
    classes = [each for each in nodes if isinstance(each, ast.ClassDef)]
    for each in classes:
        fields = [line.target.id for line in each.body if isinstance(line, ast.AnnAssign)]
        note(each.name, fields)
    errors = {"TritonLoraError"}
    while more := {c.name for c in classes if errors & {*map(ast.unparse, c.bases)}} - errors:
        errors |= more
    for name in (*errors, "__init__"):
        places[name].add(0)
    return places


def _words(*values):
    for value in values:
        match value:
            case ast.Constant(str(text)) if WORD.fullmatch(text):
                yield text
            case ast.IfExp(_, either, other):
                yield from _words(either, other)
            case ast.BoolOp(_, choices):
                yield from _words(*choices)
