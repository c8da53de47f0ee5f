"""`inspect`: what a dataset holds."""

import json
from typing import Any

import numpy as np

from rlrec.base.errors import UsageError
from rlrec.base.tree import map_leaves
from rlrec.datasets.dataset import Dataset, Input, contents_of
from rlrec.datasets.episode import Episode, Step
from rlrec.jobs.summary import strict_json, summarise
from rlrec.values.jsontext import to_json
from rlrec.values.snapshot import snapshot_info

SHOWN_STEPS = 5
"""From each end of an episode."""
MAX_SHOWN_NUMBERS = 32


def inspect(dataset: Input, *, episode: int | None = None) -> dict[str, Any]:
    """The object that `rlrec inspect --json` prints."""
    contents = contents_of(dataset)
    with Dataset(contents) as opened:
        summary = summarise(contents)
        if episode is not None:
            if not -len(opened) <= episode < len(opened):
                raise UsageError(
                    f"There is no episode {episode}: {opened.path} has {len(opened):,}, "
                    "counted from 0."
                )
            summary["episode"] = _describe_episode(opened[episode])
        return summary


def _describe_episode(episode: Episode) -> dict[str, Any]:
    steps = range(len(episode))
    shown = {t: episode[t] for t in sorted({*steps[:SHOWN_STEPS], *steps[-SHOWN_STEPS:]})}
    last: Step = shown[steps[-1]]
    return {
        "index": episode.index,
        "seed": episode.seed,
        "source": episode.source,
        "length": len(episode),
        "return": _brief(episode.total_reward),
        "terminated": last.terminated,
        "truncated": last.truncated,
        "unfinished": episode.unfinished,
        "reset_info": _brief(episode.reset_info),
        "steps": [
            {"step": t}
            | {
                name: _brief(getattr(step, name))
                for name in ("observation", "action", "reward", "info")
            }
            for t, step in shown.items()
        ],
        "final_observation": _brief(episode.final_observation),
    }


def _brief(value: Any) -> Any:
    """A value as JSON, with large arrays named rather than listed."""

    def shorten(leaf: Any) -> Any:
        large = isinstance(leaf, np.ndarray) and leaf.size > MAX_SHOWN_NUMBERS
        return f"<{leaf.dtype} {leaf.shape}>" if large else leaf

    return strict_json(json.loads(to_json(snapshot_info(map_leaves(shorten, value)))))
