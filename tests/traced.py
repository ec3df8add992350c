"""Runs a function through the tracer and the kernels, with a particle for each row of arguments."""

import functools

import numpy as np

from scifuse import smc


@functools.cache
def _model(function, inputs, outputs):
    @smc.model
    class Mapped:
        def initial(self):
            return (0.0,) * max(inputs, outputs)

        def transition(self, x, rng):
            results = function(rng, *x[:inputs])
            return (*results, *x[len(results) :])

        def log_likelihood(self):
            return 0.0

    return Mapped()


def on_particles(function, columns, outputs, device, dtype, key=0):
    """function(rng, *columns) gives `outputs` values. So does this, as columns."""
    columns = np.broadcast_arrays(*columns)
    particles = np.zeros((len(columns[0]), max(len(columns), outputs)), dtype)
    particles[:, : len(columns)] = np.stack(columns, 1)
    model = _model(function, len(columns), outputs)
    # With equal weights, each particle is its own ancestor.
    weights = np.zeros(len(particles), dtype)
    moved = smc.step(model, particles, weights, np.nan, key=key, t=1, device=device).particles
    return moved.T[:outputs].astype(float)
