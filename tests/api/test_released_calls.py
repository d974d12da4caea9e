"""Calls as a program written against the first release makes them."""

from inspect import signature

import pytest

from triton_lora.builder.sources.origin import Transfer
from triton_lora.controller.replica import Activity
from triton_lora.controller.services import Services
from triton_lora.controller.slots import Slots
from triton_lora.controller.store_session import Delivery
from triton_lora.decide.seats import Seat
from triton_lora.plugin.story import Story
from triton_lora.sandbox.node import launch
from triton_lora.sandbox.node.agent import NodeAgent


@pytest.mark.parametrize(
    ("function", "released"),
    [
        (NodeAgent.register, "self pretend_gpus"),
        (Services.doubt, "self key"),
        (Slots.observe, "self namespace base wanted"),
        (launch.prepare, "kube state pod ip folder"),
        (launch.shared_memory_prefix, "state pod"),
        (launch.Launch, "command environment result_file"),
        (Delivery, "artifact probes manifest_uri"),
        (Seat, "replica holding faults pool defaults placed chosen others memory report drain"),
        (Activity, "verified steps flipping withdrawing flip_state flipped_at"),
        (
            Transfer,
            "place kind access scratch interactive on_progress notes _expected _received _lock",
        ),
    ],
)
def test_released_arguments_suffice_and_keep_their_places(function, released):
    names = released.split()
    assert signature(function).bind(*names).arguments == {name: name for name in names}


def test_a_story_needs_no_mode():
    assert Story.model_fields["mode"].default == "Merged"
