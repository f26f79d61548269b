"""What `braid netbench` reads on a link whose rate is known, between two network namespaces."""

import os
import subprocess

import runs

RATE = 400e6  # In bits a second, headers included.


def main() -> None:
    for name in ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "sendrecv"]:
        flags = ["-b", "16M", "-e", "16M", "-n", "3", "-w", "1"]
        output = subprocess.check_output(
            [str(runs.TWO_HOSTS), str(runs.BRAID), "netbench", name, *flags],
            env={**os.environ, "CABLE_RATE": f"{RATE:.0f}bit", "HOST_SLOTS": "1"},
            text=True,
        )
        bits_a_second = 8e9 * float(output.rpartition("Avg bus bandwidth")[2].split()[1])
        print(f"{name}: {bits_a_second / RATE:.0%} of the link's rate", flush=True)


if __name__ == "__main__":
    main()
