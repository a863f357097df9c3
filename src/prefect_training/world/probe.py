"""Proves a world with one all-reduce. Rank 0 prints a line for each rank."""

import json

from prefect_training import world
from prefect_training.errors import TrainingError

MARK = "world-probe "


def main() -> None:
    import torch
    import torch.distributed as dist

    with world.init() as w:
        total = torch.tensor([w.rank + 1], device=w.device)
        dist.all_reduce(total)
        expected = w.size * (w.size + 1) // 2
        if total.item() != expected:
            raise TrainingError(f"The all-reduce gave rank {w.rank} {total.item()}, not {expected}.")
        own = {
            "rank": w.rank,
            "local_rank": w.local_rank,
            "host": w.host,
            "device": str(w.device),
            "device_name": torch.cuda.get_device_name(w.device) if w.device.type == "cuda" else "",
            "backend": w.backend,
            "launcher": w.launcher,
            "total": total.item(),
        }
        reports = [own] * w.size
        dist.all_gather_object(reports, own)
        if w.is_main:
            print("".join(f"{MARK}{json.dumps(report)}\n" for report in reports), end="", flush=True)


if __name__ == "__main__":
    main()
