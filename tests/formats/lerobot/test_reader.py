import json
import pathlib
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from episodic_trainer.core.errors import DataError, UsageError
from episodic_trainer.formats.io import arrow_arrays, limits
from episodic_trainer.formats.lerobot.cameras import video_frames
from episodic_trainer.formats.lerobot.folder import Folder
from episodic_trainer.formats.read import open_dataset, read_episodes
from episodic_trainer.formats.splits import SPLIT
from tests.formats.lerobot import make_samples as truth

SAMPLES = pathlib.Path(__file__).parent / 'samples'
CAMERAS = {'v21': ['top', 'side'], 'v30': ['top', 'wrist', 'side'], 'v30_h264': ['wrist']}
STEPS = 'data/chunk-000/file-000.parquet'
EPISODES = 'meta/episodes/chunk-000/file-000.parquet'
TOP = 'observation.images.top'

pytestmark = pytest.mark.filterwarnings('error')


@pytest.fixture
def copy(tmp_path):
    return lambda name: shutil.copytree(SAMPLES / name, tmp_path / name)


def edit_info(root, features=None, **changes):
    info = json.loads((root / 'meta/info.json').read_text())
    info['features'] |= features or {}
    (root / 'meta/info.json').write_text(json.dumps(info | changes))


def set_column(file, name, values):
    table = pq.read_table(file)
    table = table.drop_columns([name] if name in table.column_names else [])
    pq.write_table(table if values is None else table.append_column(name, pa.array(values)), file)


def rename(root, names):
    features = json.loads((root / 'meta/info.json').read_text())['features']
    info = json.loads((root / 'meta/info.json').read_text())
    info['features'] = {names.get(name, name): feature for name, feature in features.items()}
    (root / 'meta/info.json').write_text(json.dumps(info))
    pq.write_table(pq.read_table(root / STEPS).rename_columns(names), root / STEPS)


def assert_true_to_the_recording(episodes, cameras):
    assert [len(episode) for episode in episodes] == list(truth.LENGTHS)
    for number, episode in enumerate(episodes):
        steps, times = episode.transition_batch, range(len(episode))
        seen = steps.observation
        np.testing.assert_array_equal(seen['state'], [truth.state(number, t) for t in times], strict=True)
        np.testing.assert_array_equal(steps.action, [truth.action(number, t) for t in times], strict=True)
        assert seen['task'].tolist() == [truth.task(number, t) for t in times]
        for camera in cameras:
            expected = np.array([truth.picture(camera, number, t) for t in times])
            assert (seen[camera].shape, seen[camera].dtype) == (expected.shape, np.uint8)
            errors = np.abs(seen[camera] - expected.astype(int)).mean((1, 2))
            assert errors.max() <= (0 if camera == 'side' else 6)  # A neighbouring frame is off by 30.
            np.testing.assert_array_equal(steps.next_observation[camera][:-1], seen[camera][1:])
            assert not steps.next_observation[camera][-1].any() and not episode.has_final_observation
            assert np.shares_memory(seen[camera], steps.next_observation[camera])


@pytest.mark.parametrize('name', CAMERAS)
def test_what_lerobot_recorded(name):
    dataset = open_dataset(SAMPLES / name)
    assert_true_to_the_recording(list(dataset), CAMERAS[name])
    assert (dataset.n_episodes, dataset.has_rewards) == (3, name != 'v30_h264')
    names = {'observation.state': ['pan', 'lift', 'grip'], 'action': ['pan', 'lift']}
    assert dataset.metadata == {'fps': 30, 'robot_type': 'arm', 'names': names}
    declared = json.loads((SAMPLES / name / 'meta/info.json').read_text())['features']
    accounted = [*dataset.left_out_columns, *(each for used in dataset.columns.values() for each in used)]
    assert sorted(accounted) == sorted(declared)


@pytest.mark.parametrize('name', ['v21', 'v30'])
def test_rewards_endings_and_other_features(name):
    episodes = list(read_episodes(SAMPLES / name))
    assert [(each.terminated, each.solved) for each in episodes] == [
        (True, False),
        (False, False),
        (True, True),
    ]
    steps = episodes[1].transition_batch
    assert steps.reward.tolist() == [1, 1.25, 1.5] and steps.agent_info['operator'].tolist() == [8] * 3
    assert steps.observation['touch'][2].tolist() == [[2, 3, 4], [5, 6, 7]]


def test_version_2_0_with_frames_in_png_files(copy):
    root = copy('v21')
    edit_info(root, codebase_version='v2.0')
    (root / 'meta/episodes_stats.jsonl').unlink()
    for number, file in enumerate(sorted(root.glob('data/*/*'))):
        cells = pq.read_table(file)['observation.images.side'].to_pylist()
        usual = f'images/observation.images.side/episode_{number:06d}'
        place = ['elsewhere', usual, usual][number]
        (root / place).mkdir(parents=True)
        for cell in cells:
            (root / place / cell['path']).write_bytes(cell['bytes'])
        start = ['elsewhere', f'/home/robot/{usual}', None][number]
        paths = start and [{'bytes': None, 'path': f'{start}/{cell["path"]}'} for cell in cells]
        set_column(file, 'observation.images.side', paths)
    assert_true_to_the_recording(list(read_episodes(root)), ['side'])


def test_episodes_that_span_batches(monkeypatch):
    monkeypatch.setitem(arrow_arrays.parquet_batches.__kwdefaults__, 'max_rows', 2)
    assert_true_to_the_recording(list(read_episodes(SAMPLES / 'v30')), CAMERAS['v30'])


@pytest.mark.parametrize('part', ['..', '.', 'meta/info.json', STEPS, 'videos', 'data/*/*.parquet'])
def test_any_part_stands_for_the_whole(copy, part):
    assert [len(each) for each in read_episodes(copy('v30') / part, inputs=['state'])] == [5, 3, 6]


def test_one_table_of_steps_stands_for_every_file_with_a_warning():
    with pytest.warns(UserWarning, match='read whole, although only 1 of its 3'):
        dataset = open_dataset(SAMPLES / 'v21/data/chunk-000/episode_000001.parquet')
    assert dataset.files == (SAMPLES / 'v21/meta/info.json',)


def test_splits_hold_without_a_list_of_episodes(copy):
    edit_info(root := copy('v21'), splits={'train': '0:2', 'val': '2:3'})
    (root / 'meta/episodes.jsonl').unlink()
    assert [len(each) for each in read_episodes(root, inputs=['state'], split='train')] == [5, 3]
    marks = [each.info[SPLIT] for each in read_episodes(root, inputs=['state'])]
    assert marks == ['train', 'train', 'validation']


def test_columns_of_lists_and_gaps_in_the_numbers_of_episodes(copy):
    root = copy('v21')
    before = list(read_episodes(root, inputs=['state', 'task', 'top']))[::2]
    (root / 'data/chunk-000/episode_000001.parquet').unlink()
    lines = (root / 'meta/episodes.jsonl').read_text().splitlines()
    (root / 'meta/episodes.jsonl').write_text('\n'.join(lines[::2]))
    for file in root.glob('data/*/*.parquet'):
        table = pq.read_table(file)
        for name in ('episode_index', 'frame_index', 'timestamp', 'task_index', 'next.reward', 'next.done'):
            set_column(file, name, table[name].to_numpy()[:, None].tolist())
    after = list(read_episodes(root, inputs=['state', 'task', 'top']))
    assert [each.info['episode_index'] for each in after] == [0, 2]
    for ours, theirs in zip(after, before, strict=True):
        np.testing.assert_equal(ours.transition_batch[:5], theirs.transition_batch[:5])


def test_from_inside_and_from_a_zip(copy, tmp_path, monkeypatch):
    monkeypatch.chdir(copy('v30') / 'data/chunk-000')
    assert open_dataset('file-000.parquet').format == 'LeRobot v3.0'
    packed = shutil.make_archive(tmp_path / 'packed', 'zip', tmp_path, 'v30')
    assert_true_to_the_recording(list(read_episodes(packed)), ['top'])


def test_files_that_are_links_as_in_hugging_faces_cache(tmp_path):
    shutil.copytree(
        SAMPLES / 'v21', tmp_path / 'snapshot', copy_function=lambda a, b: pathlib.Path(b).symlink_to(a)
    )
    assert_true_to_the_recording(list(read_episodes(tmp_path)), ['top'])


def test_cameras_that_are_not_inputs_need_not_be_there(copy):
    root = copy('v30')
    shutil.rmtree(root / 'videos' / TOP)
    with pytest.raises(DataError, match=f'episode 0, camera {TOP}: .*file-000.mp4 is missing.*--inputs'):
        list(read_episodes(root))
    dataset = open_dataset(root, inputs=['wrist', 'state[:2]'])
    seen = list(dataset)[1].transition_batch.observation
    assert seen.keys() == {'wrist', 'state'} and seen['state'].tolist() == [[1, 0], [1, 1], [1, 2]]
    assert dataset.left_out_columns[TOP] == 'not among the inputs'
    assert set(dataset.left_out_inputs) == {'top', 'side', 'touch', 'task', 'state[2:3]'}


def test_picture_side():
    whole, small = (next(read_episodes(SAMPLES / 'v30', picture_side=side)) for side in (None, 48))
    blocks = whole.transition_batch.observation['top'].reshape(5, 32, 2, 48, 2, 3)
    np.testing.assert_array_equal(small.transition_batch.observation['top'], np.rint(blocks.mean((2, 4))))


def test_frames_beyond_the_limit(monkeypatch):
    monkeypatch.setattr(limits, 'MAX_DECOMPRESSED_BYTES', 100_000)
    with pytest.raises(DataError, match=f'{TOP}: 5 frames .* picture_side'):
        list(read_episodes(SAMPLES / 'v21'))
    assert len(list(read_episodes(SAMPLES / 'v21', picture_side=48))) == 3


def test_splits(copy):
    edit_info(root := copy('v30'), splits={'train': '0:2', 'val': '2:3'})
    assert [each.info[SPLIT] for each in read_episodes(root)] == ['train', 'train', 'validation']
    [episode] = read_episodes(root, split='val')
    assert episode.info == {'episode_index': 2}
    assert np.abs(episode.transition_batch.observation['top'][0, -1, 0] - np.array([30, 190, 40])).max() < 8


def test_names_of_other_conversions(copy):
    root = copy('v30')
    names = {'observation.state': 'state', 'action': 'actions', 'observation.images.side': 'wrist_image'}
    rename(root, names | {'observation.touch': 'observation.top', 'next.reward': 'reward'})
    episode = list(read_episodes(root))[1]
    keys = {'state', 'wrist_image', 'wrist', 'observation.top', TOP, 'task'}
    assert episode.transition_batch.observation.keys() == keys and episode.return_ == 3.75


def test_columns(copy):
    rename(root := copy('v30'), {'action': 'command'})
    with pytest.raises(DataError, match='no feature is named as the action.*command'):
        open_dataset(root)
    dataset = open_dataset(root, columns={'action': ['command', 'operator'], 'reward': None})
    steps = list(dataset)[1].transition_batch
    assert steps.action[2].tolist() == [12, -2, 8] and not steps.reward.any() and not steps.agent_info
    assert 'next.reward' in dataset.left_out_columns
    with pytest.raises(UsageError, match="format='tables'"):
        open_dataset(root, columns={'episode': 'operator'})


def test_features_that_cannot_be_read_are_named(copy):
    depth = {'dtype': 'video', 'shape': [64, 96, 1], 'info': {'video.is_depth_map': True}}
    edit_info(root := copy('v30'), {TOP: depth, 'speech': {'dtype': 'audio', 'shape': [1]}})
    with pytest.warns(UserWarning, match=f'{TOP} is left out'):
        dataset = open_dataset(root)
    assert 'audio' in dataset.left_out_columns['speech']
    assert 'top' not in next(iter(dataset)).transition_batch.observation


@pytest.mark.parametrize(
    ('source', 'problem'), [(1, '3 frames for its 5 rows'), (2, '6 frames for its 5 rows')]
)
def test_a_video_of_another_length(copy, source, problem):
    videos = copy('v21') / 'videos/chunk-000' / TOP
    shutil.copy(videos / f'episode_00000{source}.mp4', videos / 'episode_000000.mp4')
    with pytest.raises(DataError, match=f'episode 0, camera {TOP}: .*{problem}'):
        list(read_episodes(videos))


def test_a_video_that_dropped_a_frame(copy):
    root = copy('v21')
    with av.open(root / f'videos/chunk-000/{TOP}/episode_000000.mp4', 'w') as container:
        stream = container.add_stream('libx264', 30, width=96, height=64)
        for time in (0, 1, 3, 4, 5):
            frame = av.VideoFrame.from_ndarray(truth.picture('top', 0, time), format='rgb24')
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with pytest.raises(DataError, match=f"{TOP}: frame 2 is at 0.1000 s .* row's timestamp is 0.0667"):
        list(read_episodes(root))


def test_seeking_in_a_video_whose_frames_are_reordered(tmp_path):
    folder = Folder(tmp_path, {'codebase_version': 'v3.0', 'fps': 30, 'video_path': 'all.mp4'})
    with av.open(tmp_path / 'all.mp4', 'w') as container:
        options = {'g': '25', 'x265-params': 'log-level=0'}
        stream = container.add_stream('libx265', 30, options, width=64, height=64)
        for time in range(80):
            frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), 3 * time, np.uint8), format='rgb24')
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    with av.open(tmp_path / 'all.mp4') as container:
        whole = [frame.to_ndarray(format='rgb24') for frame in container.decode()]
    for start in (*range(22, 27), *range(70, 76)):
        place = {
            'chunk_index': 0,
            'file_index': 0,
            'from_timestamp': start / 30,
            'to_timestamp': (start + 3) / 30,
        }
        listed = {f'videos/top/{key}': value for key, value in place.items()}
        frames = video_frames(folder, 'top', 0, listed, np.arange(3) / 30)
        np.testing.assert_array_equal(list(frames), whole[start : start + 3])


def cut_off(file):
    file.write_bytes(file.read_bytes()[:-200])


VIDEO = f'videos/{TOP}/chunk-000/file-000.mp4'
DAMAGE = {
    f'{TOP}: .*cannot be decoded': lambda root: (root / VIDEO).write_text('#EXTM3U\n#EXTINF:1,\nother.mp4\n'),
    f'episode ., camera {TOP}': lambda root: cut_off(root / VIDEO),
    f'episode 1, camera {TOP}: .*2 frames for its 3': lambda root: set_column(
        root / EPISODES, f'videos/{TOP}/from_timestamp', [0, 6 / 30, 8 / 30]
    ),
    f'{TOP}: meta/episodes does not say': lambda root: (root / EPISODES).unlink(),
    'info.json is not valid JSON': lambda root: cut_off(root / 'meta/info.json'),
    'info.json is not valid': lambda root: (root / 'meta/info.json').write_text(''),
    'task 1 has no text': lambda root: set_column(root / 'meta/tasks.parquet', 'task', ['Go', None]),
    "format 'v4.0'": lambda root: edit_info(root, codebase_version='v4.0'),
    "'fps' must be": lambda root: edit_info(root, fps=0),
    'a dtype and a shape': lambda root: edit_info(root, {'x': {}}),
    'not a range': lambda root: edit_info(root, splits={'train': 'most'}),
    r'\.\./v21.*outside': lambda root: edit_info(root, data_path='../v21/{file_index}.parquet'),
    "'/videos.*outside": lambda root: edit_info(root, video_path='/videos/{video_key}.mp4'),
    'unknown field': lambda root: edit_info(root, video_path='{home}/a.mp4'),
    'no such task': lambda root: set_column(root / STEPS, 'task_index', [9] * 14),
    'feature action, but': lambda root: set_column(root / STEPS, 'action', None),
    'action has gaps': lambda root: set_column(root / STEPS, 'action', [None, *[[1.0, 2.0]] * 13]),
    'cannot be the reward': lambda root: set_column(root / STEPS, 'next.reward', [[1.0, 2.0]] * 14),
    'does not rise': lambda root: set_column(root / STEPS, 'frame_index', list(range(14, 0, -1))),
    'has 3 rows, but.* 4': lambda root: set_column(root / EPISODES, 'length', [5, 4, 6]),
    'two places': lambda root: shutil.copy(root / STEPS, root / STEPS.replace('file-000', 'file-001')),
}


@pytest.mark.parametrize('message', DAMAGE)
def test_damage(copy, message):
    DAMAGE[message](root := copy('v30'))
    with pytest.raises(DataError, match=message):
        list(read_episodes(root))


def test_episodes_that_are_missing_or_unlisted(copy):
    root = copy('v21')
    (root / 'data/chunk-000/episode_000000.parquet').unlink()
    lines = (root / 'meta/episodes.jsonl').read_bytes().splitlines()
    (root / 'meta/episodes.jsonl').write_bytes(b'\xef\xbb\xbf' + b'\r\n'.join(lines[:2]))
    with (
        pytest.warns(UserWarning, match='lacks episodes 0'),
        pytest.warns(UserWarning, match='2 are left out'),
    ):
        assert [each.info['episode_index'] for each in read_episodes(root)] == [1]


@pytest.mark.filterwarnings('ignore')
def test_the_steps_as_plain_tables(copy, tmp_path):
    root = copy('v30')
    for name in ('observation.images.side', 'observation.touch'):
        set_column(root / STEPS, name, None)
    for dataset in open_dataset(root, format='tables'), open_dataset(shutil.copy(root / STEPS, tmp_path)):
        facts = [(each.return_, each.terminated, each.solved) for each in dataset]
        assert facts == [(2.5, True, False), (3.75, False, False), (15.75, True, True)]
        assert 'LeRobot' not in dataset.format


@pytest.mark.parametrize('rows_a_group', [4, 5, 20])
def test_a_table_whose_last_two_rows_are_done(tmp_path, rows_a_group):
    episodes, done = [0] * 5 + [1] + [2] * 4, np.isin(range(10), [3, 4, 5])
    columns = {'observation.state': range(10), 'action': range(10), 'next.reward': np.arange(10.0)}
    table = pa.table(columns | {'episode_index': episodes, 'next.done': done})
    pq.write_table(table, tmp_path / 'steps.parquet', rows_a_group)
    read = [(each.return_, each.terminated) for each in read_episodes(tmp_path)]
    assert read == [(10, True), (5, True), (30, False)]
