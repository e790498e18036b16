import sys
from pathlib import Path

import torch
from lightning.fabric import Fabric

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
total = fabric.all_reduce(torch.tensor(fabric.global_rank + 1), reduce_op="sum")
launcher = type(fabric.strategy.cluster_environment).__name__
Path(f"{sys.argv[1]}-{fabric.global_rank}").write_text(f"{fabric.world_size} {int(total)} {launcher}")
