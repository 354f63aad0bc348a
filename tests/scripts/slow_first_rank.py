"""The first rank takes longer over its work than the launcher's group would wait."""

import time
from contextlib import nullcontext
from datetime import timedelta

import torch.distributed as dist

from oblivion.training import ranks

dist.init_process_group("gloo")
dist.group.WORLD.set_timeout(timedelta(seconds=1))
with ranks.on_first_rank(lambda: nullcontext("saved")) as result:
    time.sleep(3 if ranks.rank() == 0 else 0)
print(result)
dist.destroy_process_group()
