import pytest

from episodic_trainer.core.errors import UsageError
from episodic_trainer.formats.read import open_dataset
from tests.formats.tables.helpers import plain

pytestmark = pytest.mark.filterwarnings('error')


def table(words, episode=0):
    rows = (f'{episode},{t},{word},{"1" if word else ""}\n' for t, word in enumerate(words))
    return 'episode,obs,action,reward\n' + ''.join(rows)


def test_words_have_one_numbering_across_files(save, tmp_path):
    save(table(['none', 'no']), 'a')
    save(table(['up', ' Left ', 'up', ''], 1), 'b')
    dataset = open_dataset(tmp_path)
    episodes = list(dataset)
    assert list(dataset.action_words) == ['Left', 'no', 'none', 'up']
    assert [each.transition_batch.action.tolist() for each in episodes] == [[2, 1], [3, 0, 3]]
    assert [each.action_space_size for each in episodes] == [4, 4]


def test_letters_are_words(save):
    assert plain(save(table('NSEW')))[0][1] == [1, 2, 0, 3]
    with pytest.warns(match="'T' is read as a word and not as a flag"):
        assert plain(save(table('TNF')))[0][1] == [2, 1, 0]


def test_accents_and_wide_letters_make_no_new_word(save):
    assert plain(save(table(['caf\u00e9', 'cafe\u0301', '\uff55\uff50', 'up'])))[0][1] == [0, 0, 1, 1]


def test_the_user_may_fix_the_numbering(save):
    assert plain(save(table(['a', '2x', 'A'])), action_words=['b', 'A', 'a', '2x'])[0][1] == [2, 3, 1]


@pytest.mark.parametrize(
    ('words', 'options', 'message'),
    [
        (['1', 'left'], {}, "line 3, column 'action': 'left' is not a number"),
        (['left', '1'], {}, "column 'action': .* is not a (number|word)"),
        (['tensor(1)', 'tensor(0)'], {}, 'is not a number'),
        (['left', 'Left'], {}, "line 3, column 'action': 'Left' differs from 'left' only in case"),
        (['left', 'left.'], {}, 'only in case or punctuation'),
        (['lfet'], {'action_words': ['left']}, "not among the action_words.*Did you mean 'left'"),
        (['left'], {'action_words': 'left'}, 'a list of different words'),
    ],
)
def test_what_is_unclear_is_refused(save, words, options, message):
    with pytest.raises(UsageError, match=message):
        plain(save(table(words)), **options)
