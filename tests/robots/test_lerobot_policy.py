"""LeRobot's checkpoints as --policy, against LeRobot's own `select_action` on PushT."""

import json
import shutil

import gym_pusht  # noqa: F401
import gymnasium
import numpy as np
import pytest
import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.envs.utils import preprocess_observation
from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors
from safetensors.torch import load_file, save_file

import rlrec

PUSH = "gym_pusht/PushT-v0"
SIZE = {"observation_width": 64, "observation_height": 64}
OWN_PIXELS = {"env": PUSH, "env_args": {"obs_type": "pixels_agent_pos", **SIZE}}
SMALL = {
    "act": {
        "dim_model": 32, "n_heads": 2, "dim_feedforward": 32, "n_encoder_layers": 1,
        "use_vae": False, "chunk_size": 6, "n_action_steps": 4,
    },
    "diffusion": {
        "down_dims": (16, 32), "horizon": 8, "n_action_steps": 3, "num_inference_steps": 2,
        "diffusion_step_embed_dim": 8, "spatial_softmax_num_keypoints": 4,
    },
}  # fmt: skip


def statistics(low, high):
    low, high = torch.tensor(low), torch.tensor(high)
    return {"min": low, "max": high, "mean": (low + high) / 2, "std": (high - low) / 6}


def save(folder, kind, inputs=None, actions=([20.0, 40.0], [490.0, 470.0]), seed=0, **settings):
    """Saves an untrained policy with its processors, as `lerobot-train` does."""
    inputs = inputs or {"observation.image": (3, 64, 64), "observation.state": (2,)}
    types = {"image": FeatureType.VISUAL, "envir": FeatureType.ENV, "state": FeatureType.STATE}
    config = make_policy_config(
        kind,
        input_features={name: PolicyFeature(types[name[12:17]], s) for name, s in inputs.items()},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (len(actions[0]),))},
        device="cpu",
        pretrained_backbone_weights=None,
        **SMALL[kind] | settings,
    )
    known = {
        name: statistics(*np.float32([[0, 1]] * 3).T[..., None, None])
        if len(shape) == 3
        else statistics([0.0] * shape[0], [512.0] * shape[0])
        for name, shape in inputs.items()
    }
    torch.manual_seed(seed)
    parts = make_pre_post_processors(config, dataset_stats=known | {"action": statistics(*actions)})
    for part in (get_policy_class(kind)(config), *parts):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policies")
    return {kind: save(folder / kind, kind) for kind in SMALL}


def own_actions(folder, observations, seed=0, **changes):
    """Returns what LeRobot's evaluation would do, given each step's batch of observations."""
    config = PreTrainedConfig.from_pretrained(folder)
    vars(config).update(changes)
    policy = get_policy_class(config.type).from_pretrained(folder, config=config)
    before, after = make_pre_post_processors(config, folder)
    torch.manual_seed(seed)
    actions = [after(policy.select_action(before(preprocess_observation(o)))) for o in observations]
    return torch.stack(actions).numpy()


def steps_of(episode):
    return [episode[step].observation for step in range(len(episode))]


@pytest.mark.parametrize(("kind", "chunk"), [("act", None), ("act", 6), ("diffusion", None)])
def test_the_actions_are_those_of_select_action(kind, chunk, saved, tmp_path):
    options = {"policy": saved[kind], "action_chunk": chunk, "max_episode_steps": 10}
    dataset = rlrec.collect(output=tmp_path / "a.h5", episodes=2, **OWN_PIXELS, **options)
    changes = {"n_action_steps": chunk} if chunk else {}
    for episode in dataset:
        wanted = own_actions(saved[kind], steps_of(episode), episode.seed, **changes)[:, 0]
        np.testing.assert_array_equal(episode.actions, wanted)
    assert dataset.manifest["sources"][0]["policy"]["algorithm"] == kind
    assert rlrec.verify(dataset, replay=True)["ok"]


def test_an_environments_own_frames_come_through_the_filters(saved, tmp_path):
    options = {"env_args": {"obs_type": "pixels_agent_pos"}, "filters": ["resize:64", "flip"]}
    (episode,) = rlrec.collect(PUSH, tmp_path / "a.h5", policy=saved["act"], steps=5, **options)
    wanted = own_actions(saved["act"], steps_of(episode))[:, 0]
    np.testing.assert_array_equal(episode.actions, wanted)


def test_a_temporal_ensemble_and_an_expert_look_at_every_step(saved, tmp_path):
    folder = save(tmp_path / "act", "act", n_action_steps=1, temporal_ensemble_coeff=0.01)
    options = {"policy": folder, "expert": saved["act"], "max_episode_steps": 5}
    (episode,) = rlrec.collect(output=tmp_path / "a.h5", episodes=1, **OWN_PIXELS, **options)
    np.testing.assert_array_equal(episode.actions, own_actions(folder, steps_of(episode))[:, 0])
    labels = own_actions(saved["act"], steps_of(episode), n_action_steps=1)[:, 0]
    np.testing.assert_array_equal(episode.extras["expert_actions"], labels)


def test_a_batch_is_lerobots_batch_on_any_number_of_workers(saved, tmp_path):
    options = {"policy": saved["diffusion"], "num_envs": 3, "max_episode_steps": 5, "episodes": 6}
    dataset = rlrec.collect(output=tmp_path / "a.h5", **OWN_PIXELS, **options)
    batch = [dataset[index] for index in range(3, 6)]
    steps = [
        {key: np.stack([each.observations[key][step] for each in batch]) for key in batch[0][0][0]}
        for step in range(5)
    ]
    wanted = own_actions(saved["diffusion"], steps, batch[-1].seed).swapaxes(0, 1)
    np.testing.assert_array_equal([each.actions for each in batch], wanted)
    again = rlrec.collect(output=tmp_path / "b.h5", workers=2, **OWN_PIXELS, **options)
    assert again.digest == dataset.digest


def test_rendered_frames_and_given_keys(tmp_path):
    inputs = {"observation.images.front": (3, 48, 64), "observation.state": (3,)}
    folder = save(tmp_path / "act", "act", inputs, actions=([-1.0], [1.0]))
    options = {"policy": folder, "pixels": True, "episodes": 1, "max_episode_steps": 5}

    def collect(**more):
        return rlrec.collect("Pendulum-v1", tmp_path / "a.h5", overwrite=True, **options | more)

    with pytest.raises(rlrec.UsageError, match="Add --squashed if its data had the filter"):
        collect()
    options["squashed"] = True
    with pytest.raises(rlrec.UsageError, match="has state, pixels.*--policy-key observation.im"):
        collect()
    options["policy_keys"] = {"observation": {"images": {"front": "pixels"}}}
    with pytest.raises(rlrec.UsageError, match="Give --pixel-size 64x48"):
        collect()
    dataset = collect(filters=["resize:64x48"])
    seen = [
        {"pixels": {"front": each["pixels"]}, "agent_pos": each["state"]}
        for each in steps_of(dataset[0])
    ]
    wanted = 2 * own_actions(folder, seen)[:, 0].clip(-1, 1)
    np.testing.assert_allclose(dataset[0].actions, wanted, atol=1e-6)
    (recipe := tmp_path / "recipe.toml").write_text(rlrec.recipe_of(dataset))
    again = rlrec.collect(output=tmp_path / "b.h5", **rlrec.read_recipe(recipe))
    assert again.digest == dataset.digest


def test_the_checkpoints_of_a_run_take_turns_and_a_loaded_one_acts(tmp_path):
    inputs = {"observation.state": (2,), "observation.environment_state": (16,)}
    steps = [tmp_path / "run" / "checkpoints" / name for name in ("000020", "000100")]
    folders = [
        save(each / "pretrained_model", "act", inputs, seed=s) for s, each in enumerate(steps)
    ]
    (steps[0].parent / "last").symlink_to("000100")
    env_args = {"obs_type": "environment_state_agent_pos"}
    options = {"env_args": env_args, "policy": tmp_path / "run", "max_episode_steps": 5}
    dataset = rlrec.collect(PUSH, tmp_path / "a.h5", episodes=2, **options)
    for episode, folder in zip(dataset, folders, strict=True):
        np.testing.assert_array_equal(episode.actions, own_actions(folder, steps_of(episode))[:, 0])
    policy = rlrec.load_policy(steps[0].parent / "last", gymnasium.make(PUSH, **env_args))
    np.testing.assert_array_equal([*map(policy, steps_of(dataset[1]))], dataset[1].actions)


@pytest.mark.filterwarnings("ignore")
def test_only_bounds_that_the_training_data_kept_are_enforced(tmp_path):
    inputs = {"observation.state": (2,), "observation.environment_state": (16,)}
    folder = save(tmp_path / "act", "act", inputs, actions=([500.0, 600.0], [512.0, 700.0]))
    weights = load_file(folder / "model.safetensors")
    weights["model.action_head.bias"] += 1e5
    save_file(weights, folder / "model.safetensors")
    options = {"env_args": {"obs_type": "environment_state_agent_pos"}, "steps": 1}
    (action,) = rlrec.collect(PUSH, tmp_path / "a.h5", policy=folder, **options)[0].actions
    assert action[0] == 512 and action[1] > 1e5


def edited(folder, copy, name, change):
    shutil.copytree(folder, copy)
    content = json.loads((copy / name).read_text())
    change(content)
    (copy / name).write_text(json.dumps(content))
    return copy


def test_a_checkpoints_own_code_needs_trust(saved, tmp_path):
    step = {"class": "some_lab.steps.Blur", "config": {}}
    name, copy = "policy_preprocessor.json", tmp_path / "act"
    edited(saved["act"], copy, name, lambda content: content["steps"].append(step))
    with pytest.raises(rlrec.RlrecError, match="some_lab.steps.*add --trust-checkpoint"):
        rlrec.collect(output=tmp_path / "a.h5", episodes=1, policy=copy, **OWN_PIXELS)


def test_weights_that_do_not_fit_and_missing_processors_are_refused(saved, tmp_path):
    copy = edited(saved["act"], tmp_path / "a", "config.json", lambda c: c.update(use_vae=True))
    with pytest.raises(rlrec.RlrecError, match="LeRobot cannot load .*Missing key"):
        rlrec.collect(output=tmp_path / "a.h5", episodes=1, policy=copy, **OWN_PIXELS)
    (copy / "policy_preprocessor.json").unlink()
    with pytest.raises(rlrec.RlrecError, match="migrate_policy_normalization"):
        rlrec.collect(output=tmp_path / "a.h5", episodes=1, policy=copy, **OWN_PIXELS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_chunk": 7}, "at most 6 actions at once"),
        ({"env": "Pendulum-v1", "env_args": {}}, r"actions of shape \(2,\), but Pendulum-v1"),
        ({"env_args": {}}, "takes observation.image.*Add --pixels or --camera"),
        ({"policy_keys": {"observation.imag": "pixels"}}, "Did you mean observation.image"),
        ({"policy_keys": {"observation.state": "joints"}}, "finds no 'joints'. The run has"),
        (
            {"policy_keys": {"observation.state": "agent_pos,agent_pos"}},
            "2 numbers, but there are 4",
        ),
        ({"filters": ["normalize:mean=0,std=9,key=agent_pos"]}, "Drop the filter normalize"),
    ],
)
def test_what_does_not_fit_is_refused(options, message, saved, tmp_path):
    with pytest.raises(rlrec.UsageError, match=message):
        rlrec.collect(
            output=tmp_path / "a.h5", episodes=1, policy=saved["act"], **OWN_PIXELS | options
        )


@pytest.mark.parametrize("spec", ["lab/pusher", "hf://lab/pusher@main"])
def test_an_id_of_the_hub_is_found_in_its_cache(spec, saved, tmp_path):
    from huggingface_hub.constants import HF_HUB_CACHE

    repository, commit = tmp_path / HF_HUB_CACHE / "models--lab--pusher", "a" * 40
    shutil.copytree(saved["act"], repository / "snapshots" / commit, dirs_exist_ok=True)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    options = OWN_PIXELS | {"episodes": 1, "max_episode_steps": 3}
    fetched = rlrec.collect(output=tmp_path / "a.h5", policy=spec, **options)
    local = rlrec.collect(output=tmp_path / "b.h5", policy=saved["act"], **options)
    assert fetched.digest == local.digest
    assert fetched.manifest["sources"][0]["recipe"]["policy"][0].startswith("hf://lab/pusher")
