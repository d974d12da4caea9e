"""STAND-IN for Argo CD: runs the shipped Lua in Lua 5.1, with no more than Argo CD gives it.

Argo CD's own interpreter is gopher-lua, which implements the same version of the language.
"""

from pathlib import Path

import yaml
from lupa import lua51

EXAMPLES = Path(__file__).parents[2] / "examples" / "gitops"
SETTINGS = yaml.safe_load((EXAMPLES / "argocd" / "argocd-cm.yaml").read_text())["data"]
# Without useOpenLibs there is no string and no math library, and strings have no methods.
_SANDBOX = """
debug.setmetatable("", nil)
return function(script, obj)
  local run = assert(loadstring(script))
  return setfenv(run, {obj = obj, error = error, ipairs = ipairs, pairs = pairs})()
end
"""


def health(resource):
    return _run(_setting("health", resource), resource)


def actions(resource):
    """Whether each is enabled."""
    offered = _run(_actions(resource)["discovery.lua"], resource)
    return {name: not action["disabled"] for name, action in offered.items()}


def enabled_actions(resource):
    return {name for name, enabled in actions(resource).items() if enabled}


def patch_for(action, resource):
    """The merge patch that Argo CD would send."""
    scripts = {each["name"]: each["action.lua"] for each in _actions(resource)["definitions"]}
    # Lua has one kind of empty table, and Argo CD restores the kind that each one had.
    return _difference(_run("return obj", resource), _run(scripts[action], resource))


def _setting(type, resource):
    group = resource["apiVersion"].partition("/")[0]
    return SETTINGS[f"resource.customizations.{type}.{group}_{resource['kind']}"]


def _actions(resource):
    return yaml.safe_load(_setting("actions", resource))


def _run(script, resource):
    lua = lua51.LuaRuntime(register_eval=False, register_builtins=False)
    return _from_lua(lua.execute(_SANDBOX)(script, lua.table_from(resource, recursive=True)))


def _from_lua(value):
    if lua51.lua_type(value) != "table":
        return value
    items = {key: _from_lua(each) for key, each in value.items()}
    return [items[number] for number in sorted(items)] if 1 in items else items


def _difference(before, after):
    patch = dict.fromkeys(before.keys() - after.keys())
    for key, value in after.items():
        if value != (old := before.get(key)):
            nested = isinstance(old, dict) and isinstance(value, dict)
            patch[key] = _difference(old, value) if nested else value
    return patch
