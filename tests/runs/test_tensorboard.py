import types

import gin
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata
from tensorboard.util.tensor_util import make_ndarray

import episodic_trainer as et
from episodic_trainer.runs.folder.run_folder import RunFolder


def epoch(number, **metrics):
    return {'epoch': number, 'train/loss': 1 / number, 'time/epoch': 10.0 * number, **metrics}


def log(path, kept, new):
    """Makes the calls of a run that starts with the epochs `kept`."""
    run, callback = types.SimpleNamespace(folder=RunFolder(path), history=kept), et.TensorBoard()
    callback.on_start(run)
    for metrics in new:
        callback.on_epoch(run, metrics)
    callback.on_end(run)


def load(path):
    return EventAccumulator(str(path / 'tensorboard'), size_guidance={'tensors': 0}).Reload()


def points(events, tag):
    return [(each.step, make_ndarray(each.tensor_proto).item()) for each in events.Tensors(tag)]


def test_tensorboard_reads_each_number_as_a_scalar(tmp_path):
    long = 'replay/bucket/' + 'żółw ' * 60
    odd = {'null': None, 'nan': float('nan'), 'huge': 1e300, 'text': 'x'}
    log(tmp_path, [], [epoch(1, **odd), epoch(2, **{long: 7}), epoch(256, **{'eval/return_mean': -2.5})])
    events = load(tmp_path)
    assert set(events.PluginTagToContent('scalars')) == {'train/loss', 'time/epoch', 'eval/return_mean', long}
    assert points(events, 'train/loss') == [(1, 1), (2, 0.5), (256, 1 / 256)]
    assert points(events, 'eval/return_mean') == [(256, -2.5)]
    assert points(events, long) == [(2, 7)]


def test_bindings_are_hyperparameters_of_their_own_types(tmp_path):
    et.load_config(
        bindings=[
            'discount = 0.97',
            'a/mlp.hidden_sizes = (8, 4)',
            'mlp.output_zero_init = False',
            'SupervisedTrainer.batch_size = 32',
            'SupervisedTrainer.target = @target_return',
        ]
    )
    log(tmp_path, [], [epoch(1)])
    gin.clear_config()
    content = load(tmp_path).PluginTagToContent('hparams')[metadata.SESSION_START_INFO_TAG]
    values = metadata.parse_session_start_info_plugin_data(content).hparams
    assert {name: [(f.name, v) for f, v in value.ListFields()] for name, value in values.items()} == {
        'discount': [('number_value', 0.97)],
        'a/mlp.hidden_sizes': [('string_value', '(8, 4)')],
        'mlp.output_zero_init': [('bool_value', False)],
        'SupervisedTrainer.batch_size': [('number_value', 32)],
        'SupervisedTrainer.target': [('string_value', '@target_return')],
    }


@pytest.mark.parametrize('n_kept', [0, 2])
def test_a_resume_leaves_no_stale_point_even_in_a_running_tensorboard(tmp_path, n_kept):
    log(tmp_path, [], [epoch(1), epoch(2), *(epoch(number, **{'train/loss': 9}) for number in (3, 4, 5))])
    running = load(tmp_path)
    [file] = (tmp_path / 'tensorboard').iterdir()
    with file.open('ab') as torn:
        torn.write(b'\x40\0\0')
    epochs = [epoch(number) for number in (1, 2, 4)]
    log(tmp_path, epochs[:n_kept], epochs[n_kept:])
    for events in (load(tmp_path), running.Reload()):
        assert points(events, 'train/loss') == [(1, 1), (2, 0.5), (4, 0.25)]


def test_kept_epochs_are_as_far_apart_as_they_took_and_other_files_stay(tmp_path):
    (tmp_path / 'tensorboard').mkdir()
    (theirs := tmp_path / 'tensorboard/events.out.tfevents.1.mine').touch()
    log(tmp_path, [epoch(1), epoch(2), epoch(3)], [])
    first, second, third = (each.wall_time for each in load(tmp_path).Tensors('train/loss'))
    assert (second - first, third - second) == pytest.approx((20, 30))
    assert theirs.exists()


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path):
    (tmp_path / 'tensorboard').write_text('a file')
    with pytest.warns(UserWarning, match='goes on without TensorBoard') as warned:
        log(tmp_path, [], [epoch(1), epoch(2)])
    assert len(warned) == 1


def test_a_real_run_and_its_resume_give_tensorboard_and_the_report_its_metrics(tmp_path):
    signature = et.NetworkSignature(et.TensorSignature((1,)), {'value': et.TensorSignature((1,))})
    episode = et.Episode.from_arrays([[0.0], [1.0], [2.0]], [0, 0], [1.0, 2.0])
    trainer = et.SupervisedTrainer(signature, target=et.target_reward, n_steps_per_epoch=2, seed=0)
    network = et.KerasNetwork(signature, jit_compile=False, seed=0)
    for n_epochs in (2, 3):
        run = et.Run(
            trainer, network, None, tmp_path, fill_fn=lambda t: t.add_episode(episode), n_epochs=n_epochs
        )
        run.run()
    losses = [metrics['train/value/loss'] for metrics in run.history]
    steps, values = zip(*points(load(tmp_path), 'train/value/loss'), strict=True)
    assert steps == (1, 2, 3) and list(values) == pytest.approx(losses)
    facts = et.report_facts(tmp_path)
    assert facts['curves']['train/value/loss']['value'] == losses
    assert sum(facts['seconds'].values()) == pytest.approx(sum(each['time/epoch'] for each in run.history))
