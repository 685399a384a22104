import functools
import json

import numpy as np
import pytest

import episodic_trainer as et
from episodic_trainer.collection.arena import play_arena
from tests.agents.doubles import constant_network
from tests.collection.nim import Nim, Race, Takes


def taking_two(chance):
    return et.PolicyAgent(temperature=1.0), constant_network([1 - chance, chance])


def test_ratings_are_near_those_that_the_players_chances_give():
    players = {'middle': taking_two(0.5), 'weak': taking_two(0.3), 'strong': taking_two(0.7)}
    result = play_arena(Race, players, n_games=400, random_opening=0)
    assert [each['name'] for each in result['players']] == ['strong', 'middle', 'weak']
    truth = 400 * np.log10(0.6 / 0.4)
    assert [each['elo'] for each in result['players']] == pytest.approx([truth, 0, -truth], abs=35)
    assert result['anchor'] == 'middle' and json.loads(json.dumps(result)) == result


def test_repeating_a_game_narrows_no_interval():
    players = {'one': Takes(1), 'two': Takes(2)}
    short, long = (play_arena(Race, players, n_games=n, random_opening=0, anchor='two') for n in (1, 50))
    assert [(each['games'], each['lost']) for each in short['matches'] + long['matches']] == [
        (2, 2),
        (50, 50),
    ]
    assert long['players'][1]['high'] == short['players'][1]['high'] > 0
    varied = play_arena(functools.partial(Nim, 2, 20), players, n_games=50)
    assert varied['matches'][0]['independent_games'] > 10


def test_among_three_the_order_of_the_players_does_not_matter():
    players = {'one': Takes(1), 'two': Takes(2)}
    forth, back = (
        play_arena(Nim, dict(order(players.items())), n_games=6, random_opening=0, anchor='one')
        for order in (list, reversed)
    )
    assert forth['players'] == [pytest.approx(each) for each in back['players']]
    # Alone, 'two' is second, first and first of three. Alone, 'one' is second, third and second.
    assert back['matches'][0]['score'] == pytest.approx((0.5 + 1 + 1 + 0.5 + 1 + 0.5) / 6)


@pytest.mark.parametrize(
    ('env', 'players', 'message'),
    [
        (Nim, {'a': Takes(1)}, 'two or more'),
        (Nim, {'a': Takes(1), 'b': Takes}, "The agent of 'b'"),
        ('CartPole-v1', {'a': Takes(1), 'b': Takes(1)}, 'not a game'),
        (Nim, {'a': Takes(1), 'b': (et.PolicyAgent(), constant_network([1, 2, 3]))}, 'match of a and b: '),
    ],
)
def test_mistakes_are_explained(env, players, message):
    with pytest.raises(et.UsageError, match=message):
        play_arena(env, players)
