"""A chat template is a user's program. Whatever it does, the gateway and other templates go on."""

import asyncio

import pytest

from triton_lora.gateway.errors import RevisionFailed
from triton_lora.gateway.templates import Templates

MESSAGES = [{"role": "user", "content": "{{ 1 + 1 }} é"}]
SOUND = "{{ bos_token }}{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% endfor %}"  # noqa: E501
RENDERED = '<s>{"role": "user", "content": "{{ 1 + 1 }} é"}'
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
FAULTS = {
    "{{ ''.__class__.__mro__[1].__subclasses__() }}": (500, "unsafe"),
    "{{ cycler.__init__.__globals__.os.environ }}": (500, "unsafe"),
    "{% include 'chat_template.jinja' %}": (500, "no loader"),
    "{{ messages.clear() }}": (500, "unsafe"),
    "{{ 'a' * 10**9 }}": (500, "MemoryError"),
    "{{ 'a' * 10**7 }}": (500, "characters"),
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": (500, "recursion"),
    "{% if %}": (500, "Expected an expression"),
    "{{ raise_exception('Roles must alternate') }}": (400, "Roles must alternate"),
    LOOP: (500, "more than 2 s"),
}


def run(story):
    async def with_templates():
        templates = Templates()
        try:
            await story(lambda text: templates.render(text, MESSAGES, {"bos_token": "<s>"}))
        finally:
            await templates.close()

    asyncio.run(with_templates())


def test_a_template_that_misbehaves_fails_alone():
    async def story(render):
        for template, (status, words) in FAULTS.items():
            with pytest.raises(RevisionFailed, match=words) as caught:
                await render(template)
            assert caught.value.status == status
            assert await render(SOUND) == RENDERED

    run(story)


def test_slow_templates_and_clients_that_leave_do_not_hold_up_or_mix_up_the_others():
    async def story(render):
        slow = [asyncio.create_task(render(LOOP)) for _ in range(20)]
        left = asyncio.create_task(render("another answer"))
        await asyncio.sleep(0)
        left.cancel()
        assert await render(SOUND) == RENDERED
        assert not slow[-1].done()
        for each in slow:
            each.cancel()

    run(story)
