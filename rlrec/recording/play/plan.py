"""The plan of a run in which a person plays."""

import functools
from typing import cast

from rlrec.base.errors import DamagedError, Notify, RlrecError, UsageError, ignore
from rlrec.datasets.contents import Contents
from rlrec.envs.rebuild import Trust
from rlrec.options.run import CollectOptions
from rlrec.recording.plan import RunPlan
from rlrec.recording.play.loop import PlayLoop
from rlrec.recording.play.setup import PlaySetup
from rlrec.recording.reruns.comparison import Diverged
from rlrec.recording.reruns.loop import RerunLoop, Results
from rlrec.recording.reruns.plan import RerunPlan
from rlrec.writing.encoder import Encoder


class PlayPlan(RunPlan):
    """A plan that runs one episode at a time, and none that the person does not see."""

    can_be_tried = can_skip_frames = False
    batch_size = 1
    setup_class = PlaySetup

    def __init__(self, options: CollectOptions, notify: Notify) -> None:
        self.loop = functools.partial(PlayLoop, self)
        super().__init__(options, notify)

    def _set_up(self) -> None:
        if self.options.vector:
            raise UsageError("A person cannot play a batched simulator. Name a single environment.")
        super()._set_up()
        for setup in self.setups:
            cast(PlaySetup, setup).take_controls(self.options.controls)

    def change_in_replay(self, sample: Contents) -> str | None:
        """Runs some stored episodes with their actions, since nobody can play them alike again."""
        trust = Trust(code=True, arguments=self.options.env_args)  # the recipe is the user's own
        try:
            with RerunPlan(sample, trust, ignore) as plan:
                results = Results(plan.backwards())
                with RerunLoop(plan, Encoder(plan.chain.given_spaces, ignore)) as loop:
                    loop.run(results)
        except DamagedError:
            raise
        except RlrecError:  # as when the environment was given as an object
            return None
        for failure in results.failures.values():
            if isinstance(failure.cause, Diverged):
                return f"at step {failure.step} of a stored episode, {failure.cause}"
        return None
