import pytest

import episodic_trainer as et
from tests.agents.doubles import constant_network
from tests.collection.nim import Nim, Takes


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


def preferring(*cells):
    return constant_network([9 - cells.index(n) if n in cells else 0.1 for n in range(9)], (3, 3, 2))


def moves(game):
    return game.transition_batch.action.tolist()


def test_each_side_acts_on_its_own_network_in_batches():
    both = {'agent': preferring(0, 1, 2), 'opponent': preferring(8, 7, 6)}
    games = et.play_match(et.in_a_row_env, et.PolicyAgent(), et.PolicyAgent(), both, n_episodes=10)
    assert [*map(moves, games)] == [[0, 8, 1, 7, 2], [8, 0, 7, 1, 6]] * 5
    assert {len(inputs) for network in both.values() for inputs, _ in network.calls} == {5}


@pytest.mark.parametrize('none', [{}, {'agent': None}])
def test_only_the_opponent_may_have_a_network(none):
    networks = {'opponent': preferring(8, 7, 6)} | none
    games = et.play_match(et.in_a_row_env, FirstFree(), et.PolicyAgent(), networks)
    assert [*map(moves, games)] == [[0, 8, 1, 7, 2], [8, 0, 7, 1, 6]]
    with pytest.raises(et.UsageError, match='only the opponent has one'):
        et.play_match(et.in_a_row_env, AsksBoth(), et.PolicyAgent(), networks)


class AsksBoth:
    def act(self, situation):
        own = yield et.Request(situation.observation)
        assert {'agent', 'model'} <= set(situation.signatures)
        other = yield et.Request(situation.observation, network='model')
        return ((own + 2 * other) * situation.info['action_mask']).argmax(), {}


def test_a_side_may_have_several_networks():
    ours = {'agent': preferring(1, 2), 'model': preferring(0)}
    theirs = {'agent': preferring(7, 6), 'model': preferring(8)}
    games = et.play_match(et.in_a_row_env, AsksBoth(), AsksBoth(), {'agent': ours, 'opponent': theirs})
    assert [*map(moves, games)] == [[0, 8, 1, 7, 2], [8, 0, 7, 1, 6]]
    flat = ours | {'opponent': preferring(8, 7)}
    assert moves(et.play_match(et.in_a_row_env, AsksBoth(), et.PolicyAgent(), flat)[0]) == [0, 8, 1, 7, 2]
    with pytest.raises(et.UsageError, match="in their side's dict"):
        et.play_match(et.in_a_row_env, AsksBoth(), AsksBoth(), ours | {'opponent': theirs})


def test_an_experiments_opponent_acts_on_the_network_of_that_name():
    experiment = et.Experiment(env=et.in_a_row_env, opponent=et.PolicyAgent(), networks=('agent', 'opponent'))
    both = {'agent': preferring(8, 7, 3, 5), 'opponent': preferring(0, 1, 2)}
    assert experiment.evaluate(both, seed=0)['return_max'] == -1


def test_both_seats_get_the_same_openings():
    games = et.play_match(et.in_a_row_env, FirstFree(), FirstFree(), n_episodes=40, random_opening=4)
    starts = [game.transition_batch.observation[0].tobytes() for game in games]
    assert starts[::2] == starts[1::2] and len(set(starts)) > 10
    assert sum(game.return_ for game in games) == 0 and any(game.return_ for game in games)


def test_among_three_the_agent_takes_each_seat_and_the_opponent_the_others():
    games = et.play_match(Nim, Takes(2), Takes(1), n_episodes=4)
    assert [*map(moves, games[:3])] == [[2, 1, 1, 2, 1], [1, 2, 1, 1, 2], [1, 1, 2, 1, 1, 1]]
    results = [(game.info['player'], game.return_, game.solved) for game in games]
    assert results == [(0, 0, False), (1, 1, True), (2, 1, True), (0, 0, False)]
    later = et.play_match(Nim, Takes(2), Takes(1), first_episode=2)
    assert [*map(moves, later)] == [*map(moves, games[2:])]
    assert et.play_match(lambda: Nim(stones=3), Takes(1), Takes(1))[0].return_ == -1
