"""`python -m benchmarks [NAME...]`: each benchmark in its own process, in sequence."""

import subprocess
import sys

NAMES = (
    "simulator",
    "networks",
    "gpu",
    "exchange",
    "slow_links",
    "defaults",
    "figures",
    "loading",
    "commands",
    "peer_memory",
    "flower_wall_time",
    "soak",
)

print("| name | measured | baseline | unit | ratio | target |\n" + "| --- " * 6 + "|", flush=True)
failed_names = [
    name
    for name in sys.argv[1:] or NAMES
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode
]
sys.exit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)
