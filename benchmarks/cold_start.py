"""Time and resident memory from the end of the imports: cold_start.py MODEL BATCH INPUT OUTPUT. Linux only."""

import json
import sys
import time
from pathlib import Path

from lamina import load


def resident(field: str) -> int:
    return next(
        1024 * int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line
    )


model, (rows, length, new_tokens) = sys.argv[1], map(int, sys.argv[2:])
imported, started = resident("VmRSS"), time.perf_counter()
engine = load(model)
loaded = time.perf_counter() - started
completions = engine.generate([[1 + row] * length for row in range(rows)], max_new_tokens=new_tokens, ignore_eos=True)
figures = {"first_token_s": loaded + completions[0].token_times[0], "peak_bytes": resident("VmHWM") - imported}
print(json.dumps(figures | {"weight_bytes": engine.stats.weight_bytes, "cache_bytes": engine.stats.cache_bytes}))
