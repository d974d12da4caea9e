"""Histories of specs and faults, as hypothesis makes them up."""

import asyncio

from hypothesis import strategies as st

from tests.simulation.outcome import endure
from tests.simulation.stand_ins.builder import BAD_SOURCES
from tests.simulation.stand_ins.clock import seconds
from tests.simulation.stories import serve
from triton_lora.identity.names import READINESS_MODEL

NAMES = ("one", "two")
SPELLS = (
    "api stale",
    "api slow",
    "api flaky",
    "api down",
    "events dropped",
    "events repeated",
    "events late",
    "store slow",
    "store flaky",
    "store down",
    "triton slow",
    "triton flaky",
    "loads stuck",
)


def _any(*values):
    return st.sampled_from(values)


def _act(verb, *arguments):
    return st.tuples(st.just(verb), *arguments)


def _one_of(**fields):
    return st.one_of(st.fixed_dictionaries({name: value}) for name, value in fields.items())


def edits(counts):
    name = _any(*NAMES)
    return st.one_of(
        _act("apply", name, _one_of(source=_any(2, 3, 1))),
        _act(
            "apply", name, st.fixed_dictionaries({"source": _any(2, 3), "has_canary": _any(True)})
        ),
        _act("apply", name, _one_of(source=_any(*BAD_SOURCES))),
        _act("apply", name, _one_of(replicas=_any(*counts))),
        _act("apply", name, _one_of(scale=_any(2, 1), has_canary=_any(False))),
        _act("apply_base", _one_of(source=_any(2, 1), instances=_any(2, 1))),
        _act("command", name, _any("abort", "promote", "retry")),
        _act("delete", name),
    )


_POD, _DURATION = _any(0, 1, 2), _any(5, 20, 70)
_FAULTS = st.one_of(
    _act("crash_operator"),
    _act("stop_operator", _DURATION),
    _act("crash_sidecar", _POD),
    _act("begin", _any(*SPELLS), _DURATION),
    _act("evict_jobs"),
    _act("crash_triton", _POD),
    _act("replace_pod", _POD),
    _act("freeze", _POD, _DURATION),
    _act("unload", _POD, st.integers(0, 5)),
)
_PAUSES = _any(0, 0.3, 1, 2, 3, 5, 8, 13, 30)


@st.composite
def histories(draw, faults=_FAULTS):
    """The setup, and each act with the pause after it."""
    room = draw(_any(None, None, len(NAMES), len(NAMES) + 1))
    setup = {
        "seed": draw(st.integers(0, 999)),
        "room": room,
        "is_llm": draw(_any(False, False, True)),
        "sidecars": draw(st.booleans()),
    }
    # One replica without room for two copies cannot be updated.
    counts = (2, 3, None) if room else (1, 2, 3, None)
    acts = st.booleans().flatmap(lambda is_fault: faults if is_fault else edits(counts))
    return setup, draw(st.lists(st.tuples(acts, _PAUSES), min_size=4, max_size=14))


def live_through(setup, acts):
    async def story(world):
        await serve(world, NAMES[0])
        for (verb, *arguments), pause in acts:
            _perform(world, verb, arguments)
            await asyncio.sleep(pause)

    return endure(story, **setup)


def _perform(world, verb, arguments):
    options = arguments.pop() if verb.startswith("apply") else {}
    if verb in ("crash_triton", "crash_sidecar", "replace_pod", "freeze", "unload"):
        pod = arguments[0] = world.live_pods[arguments[0]]
    if verb == "unload":
        # Triton has no call that would be safe against an unload in the middle of a step.
        if seconds() - world.network.last_effect_at < 3:
            return
        if not (
            models := sorted(pod.triton.models.keys() - {READINESS_MODEL}) if pod.triton else None
        ):
            return
        arguments[1] = models[arguments[1] % len(models)]
    getattr(world, verb)(*arguments, **options)
