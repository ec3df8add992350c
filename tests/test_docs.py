"""The manual's code and the examples run."""

import gzip
import importlib
import pathlib
import re
import runpy

import numpy as np
import pytest

from protein_models import load
from test_process import python

ROOT = pathlib.Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/filter.md",
        "docs/models.md",
        "docs/inference.md",
        "docs/outer-product-mean.md",
    ],
)
def test_code_blocks(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


def test_code_blocks_that_need_boltz():
    load("boltz")
    test_code_blocks("docs/patch.md")


def test_nile_example(device, tmp_path):
    output = python(ROOT / "examples/nile.py", "--device", device, "--plot", tmp_path / "plot.png")
    stepped, filtered, exact = map(float, re.findall(r"-\d+\.\d+", output))
    assert exact == -639.300724
    assert (stepped, filtered) == pytest.approx((exact, exact), abs=0.15)
    assert (tmp_path / "plot.png").exists()


def test_robot_example(device, tmp_path):
    options = ("--device", device, "--particles", "1000", "--plot", tmp_path / "plot.png")
    metres, degrees = map(
        float, re.findall(r"\d+\.\d+", python(ROOT / "examples/robot.py", *options))
    )
    assert metres < 0.1
    assert degrees < 0.5


def test_measles_example(device, tmp_path):
    options = ("--device", device, "--particles", "500", "--plot", tmp_path / "plot.png")
    output = python(ROOT / "examples/measles.py", *options)
    # Of 416 reports, each a few hundred cases and known to about a fifth.
    assert -416 * 6.5 < float(re.search(r"-\d+\.\d", output)[0]) < -416 * 4.5
    assert int(re.search(r"band: (\d+)%", output)[1]) > 60


def test_volatility_example(device, tmp_path):
    options = ("--device", device, "--draws", "50", "--plot", tmp_path / "plot.png")
    found = re.findall(r"-?\d\.\d+", python(ROOT / "examples/volatility.py", *options))
    mean, deviation, truth = np.array(found, float).reshape(3, 3).T
    assert (abs(mean - truth) < 3 * deviation).all()
    assert (deviation < [1, 0.05, 0.1]).all()


def test_alignment_example(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/alignment.py"))
    with gzip.open(tmp_path / "small.a3m.gz", "wb") as file:
        file.write("\ufeff#comment\r\n>query\r\nAC\r\nDE\r\n>hit > one\r\nAc.-dDX".encode())
    assert example["read_a3m"](tmp_path / "small.a3m.gz") == ["ACDE", "A-DX"]

    strength = np.linalg.norm(example["pair_representation"](example["generate"]()), axis=-1)
    np.fill_diagonal(strength, 0)
    np.testing.assert_equal(strength[20:36].argmax(1), 75 - np.arange(16))


@pytest.mark.filterwarnings("ignore:.*use_reentrant")
def test_boltz_example(tmp_path, monkeypatch, capsys, served):
    load("boltz")
    (tmp_path / "small.a3m").write_text(">query\nACDEF\n>hit\nAc-DXF\n")
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = importlib.import_module("boltz_msa")
    monkeypatch.setattr(example, "BLOCKS", 1)
    monkeypatch.setattr(example.timing, "ROUNDS", 1)
    arguments = [str(tmp_path / "small.a3m"), "--sizes=2x3", "--device=cpu", "--seconds=0"]
    monkeypatch.setattr("sys.argv", ["", *arguments])
    example.main()
    differences = re.findall(r"patched .* differs by (.*)%", capsys.readouterr().out)
    assert len(differences) == 7
    assert served
    assert max(map(float, differences)) < 2
