"""A mypy plugin that checks `Model.replace(field=value)` against the model's fields."""

from collections.abc import Callable

from mypy.nodes import ARG_NAMED_OPT, TypeInfo, Var
from mypy.plugin import MethodSigContext, Plugin
from mypy.types import FunctionLike, Instance, TypeVarType, get_proper_type

_MODEL = "triton_lora.api.model.Model"


class ReplacePlugin(Plugin):
    def get_method_signature_hook(
        self, fullname: str
    ) -> Callable[[MethodSigContext], FunctionLike] | None:
        return _signature if fullname.endswith(".replace") else None


def _signature(call: MethodSigContext) -> FunctionLike:
    receiver = get_proper_type(call.type)
    if isinstance(receiver, TypeVarType):
        receiver = get_proper_type(receiver.upper_bound)
    if not (isinstance(receiver, Instance) and receiver.type.has_base(_MODEL)):
        return call.default_signature
    fields = {
        field.name: field.type
        for model in reversed(receiver.type.mro)
        for field in _fields(model)
        if field.type
    }
    return call.default_signature.copy_modified(
        arg_names=list(fields),
        arg_types=list(fields.values()),
        arg_kinds=[ARG_NAMED_OPT] * len(fields),
    )


def _fields(model: TypeInfo) -> list[Var]:
    if model.fullname == _MODEL or not model.has_base(_MODEL):
        return []
    members = (each.node for each in model.names.values() if not each.plugin_generated)
    return [each for each in members if isinstance(each, Var) and not each.is_classvar]


def plugin(_version: str) -> type[Plugin]:
    return ReplacePlugin
