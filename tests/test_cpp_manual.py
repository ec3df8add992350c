"""The C++ manual's code is that of examples/cpp, which `make test-installed` builds and runs."""

import pathlib
import re

ROOT = pathlib.Path(__file__).parent.parent


def test_code_blocks_are_in_the_examples():
    def words(text):
        return " ".join(text.split())

    examples = words(" ".join(path.read_text() for path in (ROOT / "examples/cpp").glob("*.*")))
    manual = (ROOT / "docs/cpp.md").read_text()
    blocks = re.findall(r"```(?:cpp|cmake)\n(.*?)```", manual, re.DOTALL)
    assert blocks
    for block in blocks:
        assert words(block) in examples
