"""What the tests on JAX arrays share."""

import os
import pathlib
import re

import jax
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the card too
MANUAL = pathlib.Path(__file__).parent.parent / "docs/jax.md"


@pytest.fixture
def jax_device(device):
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    found = jax.devices(device)[0]
    with jax.default_device(found):
        yield found


def custom_calls(function, *arguments):
    """How many of ours a program makes. It must have no loop."""
    text = jax.jit(function).lower(*arguments).as_text()
    assert "stablehlo.while" not in text
    return len(re.findall(r"custom_call @scifuse", text))


def run_blocks(*headings):
    """The code of the manual's sections that begin with these words."""
    sections = [part for part in MANUAL.read_text().split("\n## ") if part.startswith(headings)]
    blocks = re.findall(r"```python\n(.*?)```", "".join(sections), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
