"""Signs that a network has nothing to learn from, or has stopped being able to."""

import math
import re
from collections.abc import Iterator

from episodic_trainer.core.errors import counted
from episodic_trainer.findings.facts import Facts
from episodic_trainer.findings.finding import Finding, figure, head_name, of_network
from episodic_trainer.trainers.probe import MAX_ROWS

LOWER_RATE = "Lower the optimizer's learning rate, such as Adam.learning_rate"
_EXPLAINED = re.compile(r'valid/((?:.*/)?)explained_variance', re.DOTALL)
_NEGLIGIBLE = 0.01  # A share of the variance.
_LEAST_HELD_OUT = 30


def no_reward(facts: Facts) -> Iterator[Finding]:
    """Rewards that never vary still teach if they end episodes sooner or later, as CartPole's do."""
    lines = facts.having('collect/reward_min', 'collect/reward_max', 'collect/episodes', 'collect/steps')
    if not lines or len(lines) < len(facts.having('collect/episodes')) or _has_other_rewards(facts):
        return
    lowest, highests = facts.values('collect/reward_min').min(), facts.values('collect/reward_max')
    highest = highests.max()
    never_ends = not facts.values('collect/terminated_rate').any()
    best_evaluation = facts.values('eval/return_max').max(initial=-float('inf'))
    if lowest == highest == 0 and best_evaluation <= 0:
        what = 'Every reward was 0'
    elif lowest == highest < 0 and never_ends and len({*facts.values('eval/return_mean')}) <= 1:
        what = f'Every reward was {figure(highest)}, and only the time limit ever ended an episode,'
    elif highests.min() == highest <= 0 and len(lines) > 1 and never_ends and _has_goal(facts, highest):
        what = f'No reward was above {figure(highest)}, and no episode was solved or terminated,'
    else:
        return
    n_episodes, n_steps = (
        int(sum(line[f'collect/{name}'] for line in lines)) for name in ('episodes', 'steps')
    )
    yield Finding(
        'The rewards were never seen',
        f'{what} in {counted(n_episodes, "episode")} of {counted(n_steps, "step")} in all. Nothing has '
        'shown the network what to aim for.',
        "Explore more (the agent's epsilon, temperature or root_noise, and Experiment.episodes_per_epoch), "
        'allow longer episodes (make_env.max_episode_steps), begin with an easier task, or add '
        'demonstrations with --data.',
    )


def _has_goal(facts: Facts, best_reward: float) -> bool:
    """Says whether a task can be solved, or the network has settled for a penalty on every step."""
    lines = facts.having('eval/return_mean', 'eval/length_mean')[-1:]
    has_settled = any(math.isclose(x['eval/return_mean'], best_reward * x['eval/length_mean']) for x in lines)
    return 'collect/solved_rate' in facts.names or (best_reward < 0 and has_settled)


def _has_other_rewards(facts: Facts) -> bool:
    """Says whether the run has ever succeeded, or learns from episodes that it did not play."""
    n_played = facts.values('collect/episodes').sum()
    stored = [name for name in facts.names if re.fullmatch(r'replay/(\w+/)?episodes', name)]
    return (
        any(facts.values(f'{group}/solved_rate').any() for group in ('collect', 'eval'))
        or any(facts.values(name).max(initial=0) > n_played for name in stored)
        or bool(facts.observed and facts.observed.has_demonstrations)
    )


def no_better_than_mean(facts: Facts) -> Iterator[Finding]:
    """One head that learns is enough, since returns may be mostly luck. In cloning, it must be the policy."""
    shares = {match[1]: facts.values(name) for name in facts.names if (match := _EXPLAINED.fullmatch(name))}
    shares = {head: values for head, values in shares.items() if len(values)}
    collects = 'collect/episodes' in facts.names
    if 'policy/' in shares and not collects:
        shares = {'policy/': shares['policy/']}
    sizes = [
        facts.values(name) for name in facts.names if re.fullmatch(r'replay/(\w+/)?validation_rows', name)
    ]
    n_rows = min(MAX_ROWS, max((each[-1] for each in sizes if len(each)), default=MAX_ROWS))
    luck = 4 / max(n_rows, 1)  # About the most that predictions which know nothing explain of so many rows.
    recent = slice(-3 if collects else -1, None)  # Where the data changes, the share swings.
    if (
        not shares
        or n_rows < _LEAST_HELD_OUT
        or max(x[recent].max() for x in shares.values()) > _NEGLIGIBLE + luck
    ):
        return
    head, values = max(shares.items(), key=lambda item: item[1][-1])
    trained = facts.values(f'train/{head}explained_variance')
    is_rising = len(values) == 1 or values[-1] > values[:-1].max() + _NEGLIGIBLE
    if is_rising and len(trained) and trained[-1] < -5 * _NEGLIGIBLE:  # It has yet to find even the mean.
        return
    name = head_name('', head[:-1])
    evidence = (
        f'On held-out rows, {name} explains {values[-1]:.1%} of the variance of its targets, where their '
        'mean explains 0%.'
    )
    evidence += f' On training rows it explains {trained[-1]:.1%}.' if len(trained) else ''
    remedy = (
        'The inputs may not tell the targets. Check that each row pairs an observation with its own '
        'target, and that SupervisedTrainer.input holds what decided it. Otherwise add data, or set '
        'KerasNetwork.normalize_inputs = True.'
    )
    if values.max() > 0.1 + luck:
        evidence += f' At its best it explained {values.max():.1%} of the held-out rows.'
        remedy = (
            'It has overfitted. Use the best epoch (--best), add data, or raise KerasNetwork.weight_decay.'
        )
    yield Finding('Validation is no better than predicting the mean', evidence, remedy)


def constant_outputs(facts: Facts) -> Iterator[Finding]:
    """A head that is pressed against its bound is constant too, as may be one without rewards."""
    if facts.observed is None or any(no_reward(facts)):
        return
    for network in facts.observed.constant:
        if all(each.network != network for each in facts.observed.unreachable):
            yield Finding(
                f'The outputs{of_network(network)} do not depend on the input',
                'In the latest epoch, rows with different inputs and targets all got the same outputs. The '
                'hidden units are dead or saturated, or training has not moved them.',
                f'{LOWER_RATE}, unless it is near 0. Scale the inputs with KerasNetwork.normalize_inputs = '
                'True.',
            )


def exploding_gradients(facts: Facts) -> Iterator[Finding]:
    """Gradients grow with the returns in a healthy run too, but not a thousandfold and in every epoch."""
    for name in facts.names:
        if not (match := re.fullmatch(r'train/(?:(\w+)/)?gradient_norm', name)):
            continue
        norms = facts.values(name)
        norms = norms[norms > 0]
        if (
            len(norms) >= 3
            and norms[-1] > max(100, 1000 * norms[0])
            and norms[-1] > 1.5 * norms[-2] > 2.25 * norms[-3]
        ):
            yield Finding(
                f'The gradients{of_network(match[1])} are exploding',
                f'Their norm has grown from {figure(norms[0])} to {figure(norms[-1])}, and is still rising '
                'fast.',
                f'{LOWER_RATE}, or clip them with Adam.global_clipnorm. If targets are bootstrapped, raise '
                'BootstrapTargets.period and keep the discount below 1.',
            )
