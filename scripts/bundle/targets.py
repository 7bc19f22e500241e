"""Prints each device target beside its measured figure, from the JSON of `selvedge bench` in files named bench-SUITE*."""

import argparse
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

Row = dict[str, Any]


class Target(NamedTuple):
    work: str
    suite: str
    covers: Callable[[Row], bool]
    peer: str
    ratio: float


def halo(neighbors: int, peer: str, ratio: float) -> Target:
    work = f"halo up to 128^3, {neighbors} peer{'s' * (neighbors > 1)}"
    return Target(work, "halo", lambda row: row["neighbors"] == neighbors and row["cells"] <= 128**3, peer, ratio)


def allreduce(sizes: str, least: int, most: int, ratio: float) -> Target:
    def covers(row: Row) -> bool:
        return bool(re.fullmatch(r"allreduce-\d+[KM]?", row["case"]) and least <= row["bytes"] <= most)

    return Target(f"allreduce {sizes}", "collective", covers, "nccl", ratio)


TARGETS = [
    *(halo(neighbors, "fused", 2) for neighbors in (1, 7, 26)),
    halo(1, "events", 1),
    halo(26, "events", 2),
    Target(
        "replayed step up to 64^3", "step", lambda row: row["group"] == "replay" and row["cells"] <= 64**3, "events", 2
    ),
    Target("halo of 256^3", "halo", lambda row: row["cells"] >= 256**3, "floor", 0.85),
    Target("pack of 4 MiB or more", "pack", lambda row: row["bytes"] >= 4 << 20, "floor", 0.85),
    Target("pack", "pack", lambda _: True, "kernel", 0.95),
    Target("pack, runs under 128 bytes", "pack", lambda row: row["group"] == "runs under 128 bytes", "memcpy3d", 2),
    allreduce("up to 64 KiB", 0, 64 << 10, 2),
    allreduce("of 1 MiB", 1 << 20, 1 << 20, 1.3),
    allreduce("of 100 MiB", 100 << 20, 100 << 20, 0.7),
]
LINE = "{:<28} {:<9} {:<8} {:>7} {:>9} {:>6} {:>7}  {}"


def placement(row: Row) -> tuple[int, int, int]:
    return row.get("ranks", 1), row["processes"], row.get("gpus", 1)


def read(paths: list[Path]) -> list[Row]:
    """The device rows. A case that was run twice in the same way counts once."""
    rows = {}
    for path in paths:
        for line in path.read_text(errors="replace").splitlines():
            # A suite that was cut off may have left half a line.
            with suppress(json.JSONDecodeError):
                row = {"suite": path.stem.split("-")[1], "processes": 1, "signals": "", **json.loads(line)}
                rows[row["suite"], row["case"], row["memory"], placement(row), row["signals"]] = row
    return [row for row in rows.values() if row["memory"] == "device"]


def is_time_sliced(row: Row) -> bool:
    return bool(row["processes"] > row.get("gpus", 1))


def judge(target: Target, rows: list[Row], remark: str) -> list[str]:
    """A line for each kind of signal. Processes that share a GPU count only where nothing else has this peer."""

    def peer_time(row: Row) -> float | None:
        time: float | None = row["floor_us"] if target.peer == "floor" else row["peers"].get(target.peer)
        return time

    rows = [row for row in rows if row["suite"] == target.suite and target.covers(row) and peer_time(row)]
    rows = [row for row in rows if not is_time_sliced(row)] or rows
    wanted, lines = f"{target.ratio:.2f}x", []
    for signals in sorted({row["signals"] for row in rows}):
        ratios = [time / row["ours_us"] for row in rows if row["signals"] == signals and (time := peer_time(row))]
        mean = geometric_mean(ratios)
        verdict = ("met" if mean >= target.ratio else "MISSED") + remark + " (time-sliced)" * is_time_sliced(rows[0])
        figures = f"{mean:.2f}x", len(ratios), f"{min(ratios):.2f}x"
        lines.append(LINE.format(target.work, target.peer, signals, wanted, *figures, verdict))
    return lines or [LINE.format(target.work, target.peer, "", wanted, "", 0, "", "NOT MEASURED")]


def judge_each_placement(target: Target, rows: list[Row], remark: str) -> list[str]:
    """Against NCCL where it ran, and elsewhere against the fastest peer that did."""
    rows, lines = [row for row in rows if row["suite"] == target.suite and target.covers(row) and row["peers"]], []
    for ranks, processes, gpus in sorted({placement(row) for row in rows}):
        placed = [row for row in rows if placement(row) == (ranks, processes, gpus)]
        leads = {
            peer: geometric_mean(row["peers"][peer] / row["ours_us"] for row in placed if peer in row["peers"])
            for peer in {peer for row in placed for peer in row["peers"]}
        }
        peer = target.peer if target.peer in leads else min(leads, key=leads.__getitem__)
        where = f"{ranks} ranks, {processes} process{'es' * (processes > 1)}, {gpus} GPU{'s' * (gpus > 1)}"
        lines += judge(target._replace(peer=peer), placed, f"{remark} ({where}{'; no NCCL' * (peer != target.peer)})")
    return lines or judge(target, [], remark)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--caveat", help="why the figures cannot be trusted")
    parser.add_argument("files", type=Path, nargs="*")
    arguments = parser.parse_args()
    rows, caveat = read(arguments.files), [arguments.caveat] if arguments.caveat else []

    lines = [*caveat, f"{'primitive':<28} {'microseconds':>12}"]
    lines += [f"{row['case']:<28} {row['ours_us']:>12.3f}" for row in rows if row["suite"] == "primitives"]
    lines += ["", LINE.format("work", "against", "signals", "target", "measured", "cases", "lowest", "verdict")]
    for target in TARGETS:
        lines += (judge_each_placement if target.peer == "nccl" else judge)(target, rows, " (void)" if caveat else "")
    print(*lines, *caveat, sep="\n")


if __name__ == "__main__":
    main()
