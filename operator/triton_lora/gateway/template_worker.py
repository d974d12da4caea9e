"""A process that renders chat templates, one for each line of JSON on its standard input.

A template is a user's program. Jinja's sandbox keeps it from Python's objects, but not from loops
and huge strings. So this process has a limit on its memory, and its parent ends it when it is slow.
"""

import json
import resource
import sys
from pathlib import Path

LONGEST_PROMPT = 2**22
"""In characters."""
_MEMORY_BYTES = 2**28


def main() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # see server.py
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + _MEMORY_BYTES,) * 2)
    print(flush=True)
    for line in sys.stdin:
        template, messages, special = json.loads(line)
        try:
            (text,), _ = render_jinja_template(
                [messages], chat_template=template, add_generation_prompt=True, **special
            )
            if len(text) > LONGEST_PROMPT:
                raise ValueError(f"it gives more than {LONGEST_PROMPT} characters")
            answer = {"text": text.encode().decode()}
        except Exception as error:
            # `raise_exception` raises exactly this class, and Jinja's own errors are subclasses.
            kind = "refusal" if type(error) is TemplateError else "fault"
            answer = {kind: str(error)[:300] or type(error).__name__}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
