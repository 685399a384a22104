import pytest

from episodic_trainer.core.errors import DataError
from tests.formats.tables.helpers import first_steps, plain

pytestmark = pytest.mark.filterwarnings('error')


@pytest.mark.parametrize(
    ('cell', 'expected'),
    [
        ('[1.5, -2]', [1.5, -2]),
        ('[ 1.5e+00 -2. ]', [1.5, -2]),
        ('(1.5, -2)', [1.5, -2]),
        ('1.5 -2', [1.5, -2]),
        ('1.5,-2', [1.5, -2]),
        ('[1,5; -2]', [1.5, -2]),
        ('[1,5]', [1, 5]),
        ('[True, False]', [True, False]),
        ('array([1.5, -2. ], dtype=float32)', [1.5, -2]),
        ('[np.float32(1.5), np.float32(-2.0)]', [1.5, -2]),
        ('[[1,2,3], [4,5,6]]', [[1, 2, 3], [4, 5, 6]]),
        ('[[1. 2. 3.]\n [4. 5. 6.]]', [[1, 2, 3], [4, 5, 6]]),
    ],
)
def test_a_list_in_one_cell(save, cell, expected):
    assert plain(save(f'obs,action,reward,done\n"{cell}",0,1,1\n'))[0][0] == [expected]


@pytest.mark.parametrize(
    ('other', 'expected'), [('0.5', 1.234), ('1.000,5', 1234), ('5', None), ('0,5', None)]
)
def test_a_point_in_a_semicolon_file_is_never_guessed(save, other, expected):
    path = save(f'obs;action;reward;done\n1;0;1.234;0\n{other};0;1;1\n')
    if expected:
        assert first_steps(path).reward[0] == expected
        return
    with pytest.raises(DataError, match="line 2, column 'reward': '1.234' may have .* Set decimal="):
        plain(path)
    assert first_steps(path, decimal=',').reward[0] == 1234
