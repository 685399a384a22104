import pytest

import episodic_trainer as et
from tests.agents.doubles import constant_network


class FirstFree:
    def act(self, situation):
        assert situation.signature is None
        return situation.info['action_mask'].argmax(), {}


def test_sides_alternate_and_returns_are_the_agents():
    # Both fill the board in order, so the first player completes the diagonal 2, 4, 6.
    network = constant_network(list(range(9, 0, -1)), input_shape=(3, 3, 2))
    games = et.play_match(et.in_a_row_env, et.PolicyAgent(), FirstFree(), network, n_episodes=3)
    assert [(game.info['player'], game.return_, game.solved) for game in games] == [
        (0, 1, True),
        (1, -1, False),
        (0, 1, True),
    ]


def test_a_task_for_one_player_is_refused():
    with pytest.raises(et.UsageError, match="info\\['player'\\] is 0 or 1"):
        et.play_match('CartPole-v1', et.RandomAgent(), et.RandomAgent())
