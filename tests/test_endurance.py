"""Long use, too little memory and absurd sizes, each in a process of its own."""

from test_process import python

PRELUDE = """
import resource, time
import numpy as np
import scifuse
from scifuse import smc

def pages(which):
    with open("/proc/self/statm") as file:
        return int(file.read().split()[which]) * resource.getpagesize()

def cap(more):
    resource.setrlimit(resource.RLIMIT_AS, (pages(0) + more, resource.RLIM_INFINITY))

def wide(*shape):
    return np.broadcast_to(np.float32(1), shape)

def pairs(msa, hidden=2):
    side, out = wide(hidden, msa.shape[-1]), wide(2, hidden * hidden)
    weights = scifuse.OpmWeights(norm_weight=side[0], a_weight=side, b_weight=side, out_weight=out)
    return scifuse.outer_product_mean(msa, None, weights, convention="boltz")

def series(model, y=np.ones(2), num_particles=8, **options):
    return smc.filter(model, y, num_particles=num_particles, key=0, **options).log_likelihood

def refused(error, call):
    try:
        call()
    except error:
        return True
    return False

built_in = smc.LinearGaussian(A=1, C=1, Q=1, R=1, initial_mean=0, initial_cov=1)
own, x, msa = smc.models.StochasticVolatility(), np.ones((8, 1)), np.arange(24.0).reshape(2, 3, 4)
calls = [
    lambda: series(built_in),
    lambda: series(own),
    lambda: smc.step(built_in, x, x[:, 0], 1.0, key=0, t=1).particles,
    lambda: smc.resample(x[:, 0], key=0).ancestors,
    lambda: pairs(msa.astype(np.float32)),
]
first = [call() for call in calls]
"""


def run(program):
    return python("-c", PRELUDE + program)


def test_a_hundred_thousand_calls_need_no_more_memory():
    growth = run("""
calls.append(lambda: refused(ValueError, lambda: series(built_in, num_particles=0)))
for turn in range(22_000):
    if turn == 5000:  # once the interpreter has filled its free lists
        before = pages(1)
    for call in calls:
        call()
print(pages(1) - before)
""")
    # The least that malloc hands out, leaked by any one of them, would be twice this.
    assert int(growth) < 256 << 10


def test_running_out_of_memory_and_going_on():
    run("""
cap(200 << 20)
for _ in range(3):
    assert refused(MemoryError, lambda: series(built_in, num_particles=1 << 28))
    assert refused(MemoryError, lambda: series(own, num_particles=1 << 23))  # for its workspace
    assert refused(MemoryError, lambda: pairs(wide(1, 20_000, 4)))
    assert all(np.array_equal(call(), before) for call, before in zip(calls, first))
""")


def test_sizes_past_the_limits_are_refused_before_any_work():
    seconds = run("""
cap(100 << 20)
start = time.process_time()
for call in (
    lambda: series(built_in, num_particles=(1 << 28) + 1),
    lambda: series(own, num_particles=1 << 40),
    lambda: series(built_in, wide((1 << 30) + 1)),
    lambda: series(own, wide((1 << 30) + 1)),
    lambda: series(built_in, replicates=1 << 32),
    lambda: series(own, wide(1 << 16, 1 << 16, 1, 1)),
    lambda: smc.step(built_in, wide(1 << 29, 1), wide(1 << 29), 1.0, key=0, t=1),
    lambda: smc.resample(wide(4), num_samples=1 << 29, key=0),
    lambda: smc.smooth(built_in, np.ones(2), num_particles=1 << 29),
    lambda: smc.simulate(own, 1 << 31),
    lambda: smc.if2(own, np.ones(2), step_sizes={"mu": 0.1}, num_particles=1 << 29),
    lambda: smc.pmmh(own, np.ones(2), priors={"mu": abs}, num_particles=8, num_chains=1 << 32),
    lambda: pairs(wide((1 << 24) + 1, 1, 4)),
    lambda: pairs(wide(1, (1 << 20) + 1, 4)),
    lambda: pairs(wide(1, 1, (1 << 16) + 1)),
    lambda: pairs(wide(1, 1, 4), hidden=1025),
):
    assert refused(ValueError, call), call.__code__.co_firstlineno
print(time.process_time() - start)
""")
    assert float(seconds) < 5
