import contextlib

import pytest

from episodic_trainer.formats.read import open_dataset, read_episodes

pytestmark = pytest.mark.filterwarnings('error')


def read(folder, rewards):
    for name, reward in rewards.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f'obs,action,reward,done\n1,0,{reward},1\n')
    dataset = open_dataset(folder)
    left_out = [str(file.relative_to(folder)) for file in dataset.left_out_files]
    return [episode.return_ for episode in dataset], left_out


@pytest.mark.parametrize(
    'name', ['a.csv~', 'a.csv.~2~', 'a.csv.bak', 'a.BAK', '#a.csv#', '~$a.csv', 'a.csv.orig']
)
def test_backups_are_not_data(tmp_path, name):
    assert read(tmp_path, {'a.csv': 1, name: 2}) == ([1], [name])
    assert [episode.return_ for episode in open_dataset(tmp_path / name)] == [2]


@pytest.mark.parametrize(
    ('name', 'reward'),
    [
        *((name, 2) for name in ('a1 - Copy (2).csv', 'a1 copy.csv', 'Copy of a1.csv', 'a1_old.csv')),
        *((name, 2) for name in ('a1.bak.csv', 'backup/a1.csv', "a1 (Al's conflicted copy 2026-01-02).csv")),
        *((name, 1) for name in ('a1 (1).csv', 'export.csv', 'saved/a1.csv')),
    ],
)
def test_copies_are_left_out_aloud(tmp_path, name, reward):
    with pytest.warns(match='is left out: (named as a copy of|the same bytes as) another'):
        assert read(tmp_path, {'a1.csv': 1, name: reward}) == ([1], [name])


def test_other_files_are_data(tmp_path):
    rewards = {'a1 (1).csv': 2, 'a1.csv': 1, 'a2.csv': 1, 'b_old.csv': 3}
    assert read(tmp_path, rewards) == ([2, 1, 1, 3], [])


def test_one_name_in_two_formats_is_pointed_out(tmp_path):
    with pytest.warns(match='a.csv, .*a.tsv are all read'):
        assert read(tmp_path, {'a.csv': 1, 'a.tsv': 2}) == ([1, 2], [])


@pytest.mark.parametrize(
    ('name', 'is_copy'),
    [
        *((name, True) for name in ('a.csv.autosave', 'a.csv-e', 'a.csv___jb_tmp___', 'a (Autosaved).csv')),
        *((name, False) for name in ('a.csv.1', 'a.csv-part2', 'b.csv.txt', 'a.test.csv')),
    ],
)
def test_a_word_after_a_whole_name_marks_a_copy(tmp_path, name, is_copy):
    for number, each in enumerate(['a.csv', name]):
        (tmp_path / each).write_text(f'episode,obs,action,reward\n{number},1,0,1\n')
    with pytest.warns(match='named as a copy') if is_copy else contextlib.nullcontext():
        assert len(list(read_episodes(tmp_path))) == 2 - is_copy
