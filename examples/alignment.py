"""Turns an a3m alignment into a pair representation, and plots the size of each pair's vector.

The weights are set by hand, not trained: both projections pass on a one-hot encoding of the
residues, so a pair's outer-product mean is its table of joint frequencies, and the last layer is a
random projection of that table. Without a file, it makes an alignment with known coupled columns.
"""

import argparse
import gzip
import pathlib
import sys

import matplotlib.pyplot as plt
import numpy as np
from numpy.typing import NDArray

import scifuse

LETTERS = "ACDEFGHIKLMNPQRSTVWY-X"
CHANNELS, PAIR_CHANNELS = len(LETTERS), 128


def read_a3m(path: pathlib.Path) -> list[str]:
    """The aligned columns of each sequence. Lower-case letters and dots are insertions."""
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig") as file:
        records = ("\n" + file.read()).split("\n>")[1:]
    rows = [
        "".join(letter for letter in record.partition("\n")[2] if letter.isupper() or letter == "-")
        for record in records
        if not record.startswith(("ss_", "sa_"))  # structure annotations, not sequences
    ]
    if len({len(row) for row in rows}) != 1 or not rows[0]:
        sys.exit(f"{path} is not an a3m alignment: expected sequences with the same aligned length")
    return rows


def generate(depth: int = 600, length: int = 96) -> list[str]:
    """Random sequences with a hairpin: column 20 + k determines column 75 - k."""
    rng = np.random.default_rng(0)
    codes = rng.integers(20, size=(depth, length))
    for k in range(16):
        codes[:, 75 - k] = rng.permutation(20)[codes[:, 20 + k]]
    return ["".join(LETTERS[code] for code in row) for row in codes]


def pair_representation(rows: list[str]) -> NDArray[np.float32]:
    codes = np.array([[LETTERS.find(letter) % CHANNELS for letter in row] for row in rows])
    identity = np.eye(CHANNELS, dtype=np.float32)
    msa = identity[codes]  # [S, N, c]
    out_weight = np.random.default_rng(0).standard_normal((PAIR_CHANNELS, CHANNELS**2), np.float32)
    weights = scifuse.OpmWeights(
        norm_weight=np.ones(CHANNELS, np.float32),
        a_weight=identity,
        b_weight=identity,
        out_weight=out_weight / CHANNELS,
    )
    # Gaps are masked here, so that two columns are not coupled by being absent together.
    mask = codes != LETTERS.index("-")
    pairs: NDArray[np.float32] = scifuse.outer_product_mean(msa, mask, weights, convention="boltz")
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("alignment", type=pathlib.Path, nargs="?", help="an .a3m or .a3m.gz file")
    parser.add_argument("--plot", type=pathlib.Path, default=pathlib.Path("alignment.png"))
    options = parser.parse_args()

    rows = read_a3m(options.alignment) if options.alignment else generate()
    pairs = pair_representation(rows)
    print(f"{len(rows)} sequences of {len(rows[0])} columns give pairs of shape {pairs.shape}")

    # Dividing by each column's own strength leaves what the two share.
    strength = np.linalg.norm(pairs, axis=-1)
    own = np.sqrt(strength.diagonal()).clip(min=1e-6)
    figure, axes = plt.subplots(figsize=(6.5, 5.5), layout="constrained")
    image = axes.imshow(strength / own / own[:, None])
    figure.colorbar(image, label="norm of a pair's channels, relative to its two columns'")
    axes.set(xlabel="residue j", ylabel="residue i")
    figure.savefig(options.plot)
    print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
