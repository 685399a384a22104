"""The recipe of `train offline`: a clone of the better actions, and a critic that finds them."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from episodic_trainer.config.bindings import Config, Reference
from episodic_trainer.config.registry import configurable
from episodic_trainer.core import pytree
from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.moments import RunningMoments
from episodic_trainer.formats.dataset import Dataset
from episodic_trainer.functions import episode_fields, multistep
from episodic_trainer.runs.defaults.action_parts import ActionPart, action_parts, like_action, statistics
from episodic_trainer.runs.defaults.clone_defaults import (
    INPUT,
    MODEL_FN,
    OWN_MODELS,
    TARGET,
    with_latest_as_best,
    with_model,
    with_optimizer,
)
from episodic_trainer.runs.defaults.survey import Survey

_IMPLICIT_Q = """
SupervisedTrainer.extras = @implicit_q_extras
SupervisedTrainer.batch_transform = @ImplicitQLearning()
infer_signature.output = {'value': @value/Standardized(), 'qualities': @ActionValues()}
"""
# The rate falls with the steps, and not towards a planned end, so the run may stop at any time.
_FALLING_RATE = """
InverseTimeDecay.initial_learning_rate = 0.002
InverseTimeDecay.decay_steps = 2500
InverseTimeDecay.decay_rate = 1.0
"""
_N_LEVELS, _DEGREE, _DEVIATIONS = 33, 6, 4  # Of a continuous action, as the critic sees it.
_LONGEST_WAIT, _MAX_STRIDE = 150, 10  # For a reward, in strides; and the steps in one.


class _Steps(NamedTuple):
    """One episode's rewards, and its own discounts, of which the last is 0 if it terminated."""

    rewards: np.ndarray
    discounts: np.ndarray


@configurable
def offline_recipe(config: Config, dataset: Dataset, survey: Survey) -> Config:
    """An `Experiment.data_recipe` that learns a better policy than the data's, by `ImplicitQLearning`.

    It returns the config with defaults for all that it leaves unset. Bind it, as in
    `Experiment.data_recipe = @offline_recipe`; the experiment supplies the arguments.

    Args:
        config: The bindings so far.
        dataset: The episodes of `Experiment.data`, which must have rewards.
        survey: The shapes and statistics that one pass over those episodes found.
    """
    episodes, has_masks = _read(dataset, survey)
    _check_rewards(episodes, dataset)
    parts = action_parts(config, dataset, survey)
    config = _with_targets(config, survey, parts)
    config = _with_values(config, episodes).with_defaults(_levels(survey, parts))
    if has_masks and [part.target for part in parts] == [Reference('@target_action')] and parts[0].activation:
        config = config.with_default('infer_signature.mask_mode', {'policy': 'legal'})
        config = config.with_default('SupervisedTrainer.mask', {'policy': Reference('@mask_legal_actions')})
    return _with_training(_with_actor_and_critic(config, dataset, survey, parts), survey)


def _read(dataset: Dataset, survey: Survey) -> tuple[list[_Steps], bool]:
    """Returns the surveyed episodes' steps, and whether they all say which actions were legal."""
    episodes, has_masks, has_outcome = [], True, False
    for episode in itertools.islice(dataset, survey.n_episodes):
        episodes.append(_Steps(episode_fields.rewards(episode), episode_fields.discounts(episode, 1.0)))
        has_masks &= episode_fields.agent_infos(episode).get('legal_actions') is not None
        has_end = episode_fields.terminated(episode) or episode_fields.has_final_observation(episode)
        has_outcome |= has_end or len(episode) > 1
    if not has_outcome:
        raise UsageError(
            f'Every episode in {dataset.path} is cut off after one step, with no next observation, so no '
            "action's value is known. Mark the steps as terminated, or record the next observations."
        )
    return episodes, has_masks


def _check_rewards(episodes: list[_Steps], dataset: Dataset) -> None:
    """Equal rewards still teach if they are not 0 and some episodes end sooner than others."""
    reward = episodes[0].rewards[0]
    if any((each.rewards != reward).any() for each in episodes):
        return
    ends = [len(each.rewards) for each in episodes if not each.discounts[-1]]
    if not reward:
        problem = 'has no rewards, or only zeros'
    elif not ends or min(ends) == max(len(each.rewards) for each in episodes):
        problem = f'has the reward {reward:g} at every step, and no episode terminates sooner than another'
    else:
        return
    raise UsageError(
        f'{dataset.path} {problem}, so nothing tells better actions from worse. To imitate them all, leave '
        "out 'offline': train --data PATH"
    )


def _with_targets(config: Config, survey: Survey, parts: list[ActionPart]) -> Config:
    targets = {
        'policy': like_action(survey, [part.target for part in parts]),
        'value': Reference('@target_return'),
        'qualities': Reference('@target_return_and_action'),
    }
    details = {key: value for part in parts for key, value in part.details.items()}
    return config.with_defaults({TARGET: targets, **details, **Config.parse(_IMPLICIT_Q).values})


def _with_values(config: Config, episodes: list[_Steps]) -> Config:
    """Chooses the horizon, and the units in which the critic learns."""
    stride = _stride(episodes)
    usual = config.expand(config.values['target_return.discount']) ** (1 / stride)
    config = config.with_defaults({'implicit_q_extras.n': stride, 'implicit_q_extras.discount': usual})
    values = _value_moments(episodes, config.expand(config.values['implicit_q_extras.discount']))
    return config.with_defaults(statistics('value/Standardized', values) | statistics('ActionValues', values))


def _stride(episodes: list[_Steps]) -> int:
    """Returns how many steps to treat as one, which is several if even quick episodes wait long for news."""
    events = (np.flatnonzero((x.rewards != x.rewards[0]) | (x.discounts == 0)) for x in episodes)
    waits = [each[0] for each in events if len(each)]
    return int(np.clip(np.quantile(waits or [0], 0.25) // _LONGEST_WAIT, 1, _MAX_STRIDE))


def _value_moments(episodes: list[_Steps], discount: float) -> RunningMoments:
    """Returns those of the steps' returns, where a cut-off episode goes on to earn the mean of them."""
    rewards = np.concatenate([multistep.scan(x.rewards, discount * x.discounts) for x in episodes])
    tails = np.concatenate([np.cumprod(discount * x.discounts[::-1])[::-1] for x in episodes])
    if tails.mean() >= 1:
        raise UsageError(
            'No episode terminates, so values are endless. Set implicit_q_extras.discount below 1.'
        )
    moments = RunningMoments()
    moments.update(rewards + tails * rewards.mean() / (1 - tails.mean()))
    return moments


def _levels(survey: Survey, parts: list[ActionPart]) -> dict[str, Any]:
    """Returns the bindings of `ActionValues`, for the elements of the action's leaves end to end."""
    columns, degree = [], 0
    for part, path in zip(parts, pytree.named_leaves(survey.action), strict=True):
        (least, most), mean = map(float, survey.ranges[path]), part.moments.mean.ravel()
        if part.activation:
            columns += [(int(most - least) + 1, least, most)] * mean.size
            degree = max(degree, int(most - least))
        else:
            reach = _DEVIATIONS * np.sqrt(part.moments.variance).ravel()
            lows, highs = (np.clip(x, least, most).tolist() for x in (mean - reach, mean + reach))
            columns += zip([_N_LEVELS] * mean.size, lows, highs, strict=True)
    options = dict(zip(('sizes', 'low', 'high'), map(list, zip(*columns, strict=True)), strict=True))
    bindings: dict[str, Any] = {f'ActionValues.{k}': x if len(x) > 1 else x[0] for k, x in options.items()}
    is_discrete = all(part.activation for part in parts)
    return bindings if is_discrete else bindings | {'ActionValues.degree': max(degree, _DEGREE)}


def _with_actor_and_critic(
    config: Config, dataset: Dataset, survey: Survey, parts: list[ActionPart]
) -> Config:
    """Gives each a model of its own, unless the config names one model for all heads."""
    given, config = config, with_model(config, dataset, survey)
    if INPUT in config:
        config = config.with_default('implicit_q_extras.input', config.values[INPUT])
    if (model := config.referent(MODEL_FN)) not in OWN_MODELS:
        return config
    activations: list[Any] = []
    for part in parts:
        head = f'{part.scope}/GaussianMixture'
        if not part.activation:
            config = config.with_defaults({f'{head}.only_mode': True, **statistics(head, part.moments)})
        activations.append(part.activation or Reference(f'@{head}()'))
    policy = {'policy': like_action(survey, activations)}
    config = config.with_defaults({f'{model}.output_activation': policy, f'{model}.output_zero_init': True})
    if MODEL_FN in given:
        return config
    model_fns = {'policy': Reference(f'@{model}'), ('value', 'qualities'): Reference(f'@critic/{model}')}
    values: dict[str, Any] = {'towers.model_fns': model_fns, f'critic/{model}.output_activation': None}
    if model == 'mlp':
        values['critic/mlp.layer_norm'] = True
        config |= {'mlp.hidden_sizes': given.values.get('mlp.hidden_sizes', (128, 128))}
        values['critic/mlp.hidden_sizes'] = (128, 128, 128)
    return config.with_defaults(values) | {MODEL_FN: Reference('@towers')}


def _with_training(config: Config, survey: Survey) -> Config:
    has_grids = any(len(leaf.shape) > 2 for leaf in pytree.leaves(survey.observation))
    batch_size, usual = (64, 500) if has_grids else (256, 1500)
    n_steps = int(np.clip(math.ceil(survey.returns.count / batch_size), usual, 20 * usual))
    config = config.with_default('SupervisedTrainer.batch_size', batch_size)
    config = config.with_default('SupervisedTrainer.n_steps_per_epoch', n_steps)
    # The averaged weights give the targets, so the sooner they follow, the sooner rewards reach back.
    config = with_optimizer(
        config, use_ema=True, ema_momentum=0.96, learning_rate=Reference('@InverseTimeDecay()')
    )
    if Reference('@InverseTimeDecay()') in config.values.values():
        config = config.with_defaults(Config.parse(_FALLING_RATE).values)
    return with_latest_as_best(config)
