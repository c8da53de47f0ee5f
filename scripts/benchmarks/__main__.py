"""Prints each figure as a row of a Markdown table."""

import argparse
import warnings

from scripts.benchmarks import (
    imports,
    phases,
    reading,
    recording,
    robots,
    scale,
    simulators,
    storing,
)
from scripts.benchmarks.measuring import SETTINGS

GROUPS = {
    "random": recording.random_policy,
    "vector": recording.vector,
    "batched": recording.batched,
    "search": recording.search,
    "checkpoints": recording.checkpoints,
    "pixels": simulators.pixels,
    "cnn": simulators.cnn,
    "envpool": simulators.envpool,
    "floor": storing.beside_the_floor,
    "storing-envpool": storing.beside_envpool,
    "lanes-memory": storing.memory,
    "replay": recording.replay,
    "workers": recording.workers,
    "start-up": recording.start_up,
    "memory": recording.memory,
    "reading": reading.episodes,
    "minibatches": reading.minibatches,
    "import": reading.imports,
    "lerobot": robots.lerobot,
    "import-memory": imports.memory,
    "commands": reading.commands,
    "rewriting": scale.rewriting,
    "shards": scale.shards,
    "cluster": scale.cluster,
    "phases": phases.phases,
}


def draw(figures, file):
    """Each figure that has a target, as a multiple of it."""
    from matplotlib import pyplot

    judged = [each for each in figures if each.target][::-1]
    margins = [(each.value / each.target) ** (-1 if each.at_most else 1) for each in judged]
    _, axes = pyplot.subplots(figsize=(9, 1 + 0.24 * len(judged)), layout="constrained")
    names = [each.name.replace("`", "") for each in judged]
    colours = ["#2a7ab0" if margin >= 1 else "#c8553d" for margin in margins]
    axes.barh(names, [margin - 1 for margin in margins], left=1, color=colours)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="times better than the target", ymargin=0.01)
    axes.set_xticks([0.5, 1, 2, 4], ["0.5", "1", "2", "4"], minor=False)
    axes.minorticks_off()
    axes.tick_params(labelsize=8)
    pyplot.savefig(file, dpi=110)


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--rounds", type=int, default=SETTINGS["rounds"])
    parser.add_argument(
        "--chart", metavar="FILE", help="also draw the figures against their targets"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - GROUPS.keys():
        parser.error(f"unknown group {unknown.pop()}")
    SETTINGS["rounds"] = arguments.rounds
    warnings.simplefilter("ignore")
    print("| case | measured | target | range over rounds; cost |\n|---|--:|---|---|")
    figures = []
    for name in arguments.groups or GROUPS:
        for figure in GROUPS[name]():
            figures.append(figure)
            print(figure.row(), flush=True)
    if arguments.chart:
        draw(figures, arguments.chart)


main()
