"""Prints each figure as a row of a Markdown table, beside its target if it has one."""

import argparse
import warnings

from scripts.benchmarks import (
    compiled,
    evaluation,
    imports,
    loaders,
    phases,
    reading,
    recording,
    robots,
    scale,
    simulators,
    storing,
    viewer,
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
    "evaluation": evaluation.lerobot_evaluation,
    "envpool": simulators.envpool,
    "jax": compiled.jax_simulators,
    "floor": storing.beside_the_floor,
    "storing-envpool": storing.beside_envpool,
    "lanes-memory": storing.memory,
    "replay": recording.replay,
    "workers": recording.workers,
    "start-up": recording.start_up,
    "memory": recording.memory,
    "reading": reading.episodes,
    "minibatches": reading.minibatches,
    "chunks": reading.chunks,
    "streamed-states": reading.streamed_states,
    "loaders": loaders.beside_other_loaders,
    "import": reading.imports,
    "lerobot": robots.lerobot,
    "import-memory": imports.memory,
    "commands": reading.commands,
    "viewer": viewer.viewer,
    "rewriting": scale.rewriting,
    "shards": scale.shards,
    "cluster": scale.cluster,
    "phases": phases.phases,
}


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--rounds", type=int, default=SETTINGS["rounds"])
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - GROUPS.keys():
        parser.error(f"unknown group {unknown.pop()}")
    SETTINGS["rounds"] = arguments.rounds
    warnings.simplefilter("ignore")
    print("| case | measured | target | range over rounds; cost |\n|---|--:|---|---|")
    for name in arguments.groups or GROUPS:
        for figure in GROUPS[name]():
            print(figure.row(), flush=True)


main()
