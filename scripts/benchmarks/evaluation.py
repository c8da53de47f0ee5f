"""Evaluating ACT on PushT, beside LeRobot's own `eval_policy`. Both run in .venv-robots."""

import functools

from scripts.benchmarks.measuring import Race, folder, in_robots, serve_figures

PUSH, PIXELS = "gym_pusht/PushT-v0", {"obs_type": "pixels_agent_pos"}
# The episodes, the batch's size, and the actions taken from a prediction. ACT's default is 100.
CASES = ((16, 8, 100), (8, 1, 100), (16, 8, 10))


def lerobot_evaluation():
    return in_robots(__name__)


def save_untrained_act(path, chunk):
    import torch
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors

    place = {"mean": torch.full((2,), 256.0), "std": torch.full((2,), 50.0)}
    colour = {"mean": torch.full((3, 1, 1), 0.5), "std": torch.full((3, 1, 1), 0.2)}
    inputs = {
        "observation.image": PolicyFeature(FeatureType.VISUAL, (3, 96, 96)),
        "observation.state": PolicyFeature(FeatureType.STATE, (2,)),
    }
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (2,))}
    config = make_policy_config(
        "act", input_features=inputs, output_features=outputs, n_action_steps=chunk,
        device="cpu", pretrained_backbone_weights=None,
    )  # fmt: skip
    statistics = {"observation.image": colour, "observation.state": place, "action": place}
    processors = make_pre_post_processors(config, dataset_stats=statistics)
    for part in (get_policy_class("act")(config), *processors):
        part.save_pretrained(path)


def theirs(path, episodes, batch):
    import gymnasium
    import torch
    from lerobot.policies import get_policy_class, make_pre_post_processors
    from lerobot.scripts.lerobot_eval import eval_policy

    def unchanged(values):
        return values

    policy = get_policy_class("act").from_pretrained(path)
    processors = make_pre_post_processors(policy.config, path)
    make = functools.partial(gymnasium.make, PUSH, disable_env_checker=True, **PIXELS)
    envs = gymnasium.vector.SyncVectorEnv([make] * batch, autoreset_mode="SameStep")
    with torch.no_grad():
        eval_policy(envs, policy, unchanged, unchanged, *processors, episodes, start_seed=0)
    return episodes


def ours(path, episodes, batch):
    import rlrec

    options = {"policy": path, "num_envs": batch, "episodes": episodes, "overwrite": True}
    dataset = rlrec.collect(PUSH, path.parent / "a.h5", env_args=PIXELS, **options)
    assert set(dataset.lengths) == {300}, "an episode ended early, so the work is not the same"
    return episodes


def figures():
    import gym_pusht  # noqa: F401

    for episodes, batch, chunk in CASES:
        with folder() as path:
            save_untrained_act(path / "act", chunk)
            runs = {
                each.__name__: functools.partial(each, path / "act", episodes, batch)
                for each in (ours, theirs)
            }
            race = Race(**runs)
        title = f"ACT on PushT, a batch of {batch}, chunks of {chunk} / LeRobot's evaluation"
        yield race.speed(title, "ours", "theirs", 1, "episode")


if __name__ == "__main__":
    serve_figures(figures)
