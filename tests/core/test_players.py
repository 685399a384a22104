import numpy as np
import pytest

from episodic_trainer.core.errors import UsageError
from episodic_trainer.core.players import mover, signed_discount


def test_the_discount_is_negated_where_the_mover_changes():
    pairs = [(None, None), (1, 1), (0, 1), ('white', 'black')]
    assert [signed_discount(0.5, *pair) for pair in pairs] == [0.5, 0.5, -0.5, -0.5]
    players = np.array([3, 3, 7, 3], np.uint8)
    assert signed_discount(np.array([0.1, 0.2, 0.3]), players[:-1], players[1:]).tolist() == [0.1, -0.2, -0.3]


@pytest.mark.parametrize(
    ('players', 'listed'), [([0, np.array([1]), np.int8(0), 2], '0, 1, 2'), ([0, None], '0, None')]
)
def test_a_third_or_unnamed_player_is_refused(players, listed):
    seen = set()
    assert [mover({'player': each}, seen) for each in players[:-1]] == players[:-1]
    with pytest.raises(UsageError, match=f'names the players .{listed}.'):
        mover({'player': players[-1]}, seen)
