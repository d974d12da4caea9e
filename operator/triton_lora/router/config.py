"""The model folders of the router, and of each revision that leads to it."""

import json

from triton_lora.identity.manifests import EngineFacts
from triton_lora.identity.model_folder import ModelFolder
from triton_lora.identity.names import DIGEST_LENGTH, ROUTER
from triton_lora.router.signature import TEXT_SIGNATURE
from triton_lora.router.version.routes import ROUTE_FORMAT, all_selectors, selectors_of
from triton_lora.triton.config import (
    ENGINE_PARAMETER,
    as_text,
    optional_inputs,
    passing_on,
    streaming_config,
)


def revision_folder(name: str, engine: str, facts: EngineFacts, task_id: int | None) -> ModelFolder:
    """Returns an ensemble for the router. The digest in `name` covers engine and adapter."""
    config = passing_on(name, ROUTER, TEXT_SIGNATURE)
    config.parameters[ENGINE_PARAMETER].string_value = engine
    selectors = dict.fromkeys(selectors_of(name[-DIGEST_LENGTH:]), "max_tokens")
    config.ensemble_scheduling.step[0].input_map.update(selectors)
    route = facts.model_dump() | {"format": ROUTE_FORMAT, "engine": engine, "task_id": task_id}
    return ModelFolder(config=as_text(config), texts={"route.json": json.dumps(route, indent=1)})


def router_folder() -> ModelFolder:
    further = optional_inputs({"adapter": "STRING"} | dict.fromkeys(all_selectors(), "INT32"))
    signature = TEXT_SIGNATURE.replace(inputs=TEXT_SIGNATURE.inputs + further)
    return ModelFolder(config=as_text(streaming_config(ROUTER, "python", signature)))
