"""Inspect's own suite for sandboxes, under `machine`."""

import pytest_asyncio
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv
from inspect_ai.util._sandbox.self_check import *  # noqa: F403


@pytest_asyncio.fixture
async def sandbox_env():
    provider = registry_find_sandboxenv("fence")
    environments = await provider.sample_init("self_check", None, {})
    yield environments["default"]
    summary = await environments["default"].session.summary()
    violations = await environments["default"].session.violations()
    await provider.sample_cleanup("self_check", None, environments, False)
    assert (summary.conclusion, violations) == ("clean", [])
