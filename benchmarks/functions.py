"""What `pipelines` runs in processes. They import this module, so it imports nothing else."""


def nothing(item):
    return item


def large_array(item):
    import numpy as np

    return np.full(1 << 20, item, "float64")
