from tests.builder.conftest import builds, llm, rtx  # noqa: F401
