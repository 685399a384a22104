"""Parts of a run that do not fit each other. The run itself has observed these."""

import math
from collections.abc import Iterator

from episodic_trainer.findings.facts import Facts
from episodic_trainer.findings.finding import Finding, figure, head_name, of_network


def unequal_discounts(facts: Facts) -> Iterator[Finding]:
    for each in facts.observed.discounts if facts.observed else ():
        if not math.isclose(each.of_search, each.of_targets, abs_tol=1e-5):
            yield Finding(
                'The search and the targets have unequal discounts',
                f"{each.search} discounts by {each.of_search:g}, but the targets of head '{each.head}' "
                f'({each.function}) by {each.of_targets:g}. The search adds rewards to values of another '
                'horizon.',
                f'Give both the same discount, as with {each.search}.discount = {each.of_targets}.',
            )


def head_range(facts: Facts) -> Iterator[Finding]:
    for each in facts.observed.unreachable if facts.observed else ():
        limits = {'below': each.low, 'above': each.high}
        beyond = ' or '.join(f'{side} {figure(bound)}' for side, bound in limits.items() if bound is not None)
        named = f', {each.activation},' if each.activation else ''
        activation = f'{{{each.head!r}: @Standardized()}}' if each.head else '@Standardized()'
        remedy = (
            "Give that head no bounds in the model's output_activation, as in mlp.output_activation = "
            f'{activation} with Standardized.std = {max(-each.lowest, each.highest) / 2:.2g}, or scale the '
            'targets.'
        )
        if each.activation == 'CategoricalValue':
            remedy = 'Widen CategoricalValue.low and CategoricalValue.high until they hold every target.'
        yield Finding(
            f'The range of {head_name(each.network, each.head)} cannot reach its targets',
            f'Its activation{named} gives nothing {beyond}. The targets run from '
            f'{figure(each.lowest)} to {figure(each.highest)}, and {each.share:.0%} of them are out of '
            'reach.',
            remedy,
        )


def policy_not_distribution(facts: Facts) -> Iterator[Finding]:
    for each in facts.observed.not_distributions if facts.observed else ():
        activation = f'is {each.activation}' if each.activation else 'is no softmax'
        lowest, highest = figure(each.lowest_sum), figure(each.highest_sum)
        sums = '' if lowest == highest == '1' else f': their sums ran from {lowest} to {highest}'
        yield Finding(
            f'The policy head{of_network(each.network)} is not a distribution',
            f'Its targets are probabilities, and agents read it as such, but its activation {activation}. '
            f'Nothing keeps its outputs positive with a sum of 1{sums}.',
            "Give it a softmax in the model's output_activation, as in mlp.output_activation = "
            "{'policy': 'softmax'}.",
        )


def impossible_symmetry(facts: Facts) -> Iterator[Finding]:
    if facts.observed and facts.observed.symmetry:
        yield Finding(
            'A symmetry makes impossible observations',
            f'{facts.observed.symmetry}. The network is trained on such rows as if they were real.',
            'Mend Symmetry.input. If it was meant for another environment, set SupervisedTrainer.transform '
            '= None, or SupervisedTrainer.batch_transform = None for a RandomSymmetry.',
        )
