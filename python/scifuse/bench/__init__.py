"""`python -m scifuse.bench` times both operators beside their baselines. It needs torch."""
