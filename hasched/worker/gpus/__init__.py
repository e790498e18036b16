"""Which GPUs a worker offers, and how its jobs reach them.

`nvml` asks NVIDIA's driver what the host has. `inventory` narrows that, or what the settings declare, to the worker's
own `CUDA_VISIBLE_DEVICES`. The scheduler knows a GPU only by its index; the keeper is given each index's UUID and
device files. An index stays the same when another GPU is lost, since running jobs hold GPUs by index.
"""
