import functools

import gin
import pytest

from episodic_trainer.core.errors import UsageError
from episodic_trainer.functions.chain import call_prepare, chain
from episodic_trainer.functions.rewrites import RewardNormalizer, floor_rewards
from tests.functions.episodes import numbered


def test_functions_run_in_order_and_all_get_the_extra_arguments():
    functions = (lambda x, y: x + y, lambda x, y: x * y)
    assert chain(*functions)(1, 10) == chain(list(functions))(1, y=10) == 110
    assert chain(*functions).functions == functions


def test_a_chain_from_gin():
    gin.parse_config("""
        chain.functions = [@replace_rewards, @floor_rewards]
        replace_rewards.value = -5
        floor_rewards.minimum = -2
    """)
    assert chain()(numbered([1, 2])).return_ == -4
    assert chain(abs)(-1) == 1


def test_state_goes_to_the_members_that_have_any():
    first, second = (
        chain(RewardNormalizer(), functools.partial(floor_rewards, minimum=0), chain(RewardNormalizer()))
        for _ in range(2)
    )
    first(numbered([5, -70, 9]))
    second.set_state(first.get_state())
    assert first(numbered([1, 2])).return_ == second(numbered([1, 2])).return_
    with pytest.raises(UsageError, match='had 2 functions with state, but this one has 0'):
        chain(abs).set_state(first.get_state())


def test_only_functions_are_chained():
    with pytest.raises(UsageError, match="got 'windows'"):
        chain(['windows'])


def test_as_a_prepare_hook_each_episode_of_a_list_goes_on_alone_but_other_lists_stay_whole():
    def with_double(episode):
        return [episode, episode.with_steps(reward=2 * episode.transition_batch.reward)]

    floor = functools.partial(floor_rewards, minimum=2)
    episode = numbered([1, 3])
    made = call_prepare(chain(with_double, chain(with_double, floor)), episode)
    assert [each.return_ for each in made] == [5, 8, 8, 16]
    assert call_prepare(chain(lambda episode: [], floor), episode) == []
    assert call_prepare(chain(lambda episode: list(episode.transition_batch.reward), sum), episode) == 4
    assert call_prepare(chain(len), made) == 4
    with pytest.raises(TypeError, match='g gets each episode'):
        call_prepare(chain(with_double, lambda episodes: episodes[:1]), episode)


def test_anywhere_else_a_list_of_episodes_goes_on_whole():
    assert chain(lambda episode: [episode] * 3, len)(numbered([1, 3])) == 3
