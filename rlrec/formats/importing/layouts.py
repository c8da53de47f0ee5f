"""What the rows of each known layout mean. `arrays/columns.py` and `arrays/ends.py` apply it."""

from dataclasses import dataclass, replace

from rlrec.formats.table import AFTER, BEFORE, TERMINATED, TRUNCATED


@dataclass(frozen=True)
class Layout:
    """What the rows and flags of a tool's files mean. The defaults are for an unknown tool."""

    name: str
    format: str | None = None
    """The export format that has this layout. None stands for the importer's own, if any."""
    alignment: str = BEFORE
    """Whether a row's observation came before or after the action of that row."""
    has_late_rewards: bool = False
    """Whether a row has the action after its observation, but the reward before it."""
    with_actions: tuple[str, ...] = ()
    """Further arrays that belong to their row's action, where the alignment is `after`."""
    early_infos: tuple[str, ...] = ()
    """Infos that describe the observation of their own row, where rlrec's describe the next."""
    has_whole_episodes: bool = False
    """Whether each group of rows in `ArrayFile.cuts` is one episode, whatever its flags say."""
    has_lanes: bool = False
    """Whether each group of rows in `ArrayFile.cuts` is one environment's log of many episodes."""
    done_means: str | None = None
    """How an episode ended if there is only a `done` flag. With None, it is inferred or asked."""
    unflagged_means: str | None = None
    """How an episode ended if the file has no flags. None leaves it to the user."""
    has_opencv_images: bool = False
    """Whether its JPEG images have red and blue swapped, which OpenCV undoes as it decodes them."""


def in_groups(prefix: str) -> Layout:
    """Returns the layout of a file whose episodes are named `prefix` and a number."""
    return Layout(f"arrays for each episode, in {prefix}N/") if prefix else EPISODE_LIST


STEPS = Layout("a row for each step")
TABLE = Layout("a table of steps")
EPISODE_LIST = Layout("a list of episodes")
EPISODE_FILES = Layout("a file for each episode")
PADDED = Layout("arrays of shape (episodes, steps, ...)")
TIME_MAJOR = Layout("arrays of shape (steps, environments, ...)", has_lanes=True)
D4RL = Layout(STEPS.name, "d4rl", early_infos=("infos/qpos", "infos/qvel", "infos/mujoco"))
D3RLPY_0 = Layout("d3rlpy 0's dump", "d3rlpy", has_late_rewards=True)
D3RLPY_1 = Layout("d3rlpy 1's dump", "d3rlpy")
D3RLPY_2 = Layout("d3rlpy 2's dump", "d3rlpy")
IMITATION = Layout("imitation's trajectories")
STABLE_BASELINES = Layout("Stable Baselines' expert file")
SB3_BUFFER = Layout("Stable-Baselines3's replay buffer", has_lanes=True)
OGBENCH = Layout("OGBench's dataset", "ogbench", unflagged_means=TRUNCATED)
DREAMER = Layout(
    "Dreamer's episodes",
    "dreamer",
    alignment=AFTER,
    with_actions=("logprob",),
    has_whole_episodes=True,
    unflagged_means=TRUNCATED,
)
DRQ = replace(DREAMER, name="episodes of DrQ-v2, ExORL or V-D4RL", format=None)
PL_DREAMER = Layout("pl-dreamer's episodes", "pl-dreamer", AFTER, has_whole_episodes=True)
ALOHA = Layout("ALOHA's episodes", has_whole_episodes=True, unflagged_means=TRUNCATED)
COMPRESSED_ALOHA = replace(ALOHA, has_opencv_images=True)
# The trainers of these formats all take `done` for a termination.
_DEMOS = Layout("", has_whole_episodes=True, done_means=TERMINATED, unflagged_means=TRUNCATED)
ROBOMIMIC = replace(_DEMOS, name="robomimic's demonstrations")
LIBERO = replace(_DEMOS, name="LIBERO's demonstrations", alignment=AFTER, with_actions=("states",))
ISAAC_LAB = replace(_DEMOS, name="Isaac Lab's demonstrations")
MANISKILL = replace(_DEMOS, name="ManiSkill's trajectories", format="maniskill")
LEROBOT = replace(_DEMOS, name="a LeRobot dataset")
DIFFUSION_POLICY = replace(_DEMOS, name="Diffusion Policy's replay buffer")
RLDS = replace(_DEMOS, name="an RLDS dataset")
ENVLOGGER = replace(_DEMOS, name="envlogger's episodes")
