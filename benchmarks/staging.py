"""What it costs a step of GPT-2 to give its gradients in stages, as it does under DDP."""

import random
import statistics
from unittest import mock

import kiln
from kiln._private import distributed
from measure import Bench

BUCKET_BYTES = {"staged": 25 << 20, "whole": 0}


def main() -> None:
    bench = Bench("gpt2_train", "cpu")
    for kind, size in BUCKET_BYTES.items():
        bench.forwards[kind] = kiln.compile(bench.work.forward)
        with mock.patch.object(distributed, "bucket_bytes", return_value=size):
            bench.seconds(kind, 4)
    times: dict[str, list[float]] = {kind: [] for kind in BUCKET_BYTES}
    for _ in range(21):
        for kind in random.sample(list(times), len(times)):
            times[kind].append(bench.seconds(kind, 1))
    for kind, own in times.items():
        print(f"{kind}: {statistics.median(own) * 1e3:.0f} ms")
    print(kiln.stats()["programs"], "programs")


if __name__ == "__main__":
    main()
