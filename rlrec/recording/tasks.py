"""An episode's instruction, from its first observation or info."""

from rlrec.base.errors import RlrecError
from rlrec.base.tree import flatten
from rlrec.base.wording import is_printable, listed
from rlrec.policies.policy import Turn
from rlrec.values.snapshot import snapshot_info


def task_of(turn: Turn, key: str) -> str:
    """`key` can be a path, such as goal/text. The error's message goes on a sentence."""
    trees = (flatten(snapshot_info(each), "") for each in (turn.info, turn.observation))
    texts = {path[1:]: leaf for tree in trees for path, leaf in tree.items() if type(leaf) is str}
    if not texts.get(key) or not is_printable(texts[key]):
        others = f"There is text under {listed(texts)}" if texts else "Give it with --task instead"
        raise RlrecError(
            f"no printable text under {key!r} in the observation or the info. {others}"
        )
    return texts[key]
