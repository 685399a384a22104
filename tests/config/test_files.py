import gin
import pytest

import episodic_trainer as et
from episodic_trainer.config import files
from episodic_trainer.config.active import active_config, unwritable_bindings
from episodic_trainer.config.bindings import Config

TEXT = "# Größe\nmlp.hidden_sizes = (3,\n    4)\nmlp.activation = 'tanh'\nmake_env.id = 'it’s'\n"


@pytest.mark.parametrize(
    'content',
    [
        *(TEXT.replace('\n', '\r\n').encode(encoding) for encoding in ('utf-8-sig', 'utf-16', 'cp1252')),
        TEXT.replace("'tanh'", '‘tanh’').replace(' = ', '\xa0= ').rstrip().encode(),
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / 'base.gin').write_bytes(content)
    (tmp_path / 'main.gin').write_text("include 'cartpole'\ninclude 'base.gin'")
    et.load_config([str(tmp_path / 'main.gin')])
    keys = ('mlp.hidden_sizes', 'mlp.activation', 'make_env.id', 'Experiment.env')
    assert list(map(gin.query_parameter, keys)) == [(3, 4), 'tanh', 'it’s', 'CartPole-v1']


@pytest.mark.parametrize(
    ('line', 'message'),
    [
        ('SupervisedTrainer.batchsize = 3', r"(?s)Did you mean 'batch_size'.*line 2"),
        ('SupervisedTrainr.batch_size = 3', "Did you mean 'SupervisedTrainer'"),
        ('Adam.learning_rat = 3', "Did you mean 'learning_rate'"),
        ('mlp.hiden_sizes = [3]', "Did you mean 'hidden_sizes'"),
        ('SupervisedTrainer.target = @target_retrun', "Did you mean 'target_return'"),
        ('SupervisedTrainer.target = @target_unknown', 'needs @gin.configurable'),
        ('mlp.activation = tanh', r'(?s)line 2.*in quotes'),
        ('mlp.hidden_sizes = (3, 4', 'A binding is'),
        ('mlp.dropout = %rate', 'never sets it'),
        ('import no_such_module', 'no_such_module'),
        ("include 'mine.gin'", 'includes itself'),
        ("include 'cartpol'", "Did you mean 'cartpole'"),
    ],
)
def test_a_mistake_in_a_config_is_named(tmp_path, line, message):
    (tmp_path / 'mine.gin').write_text(f'# Mine.\n{line}\n')
    with pytest.raises(et.UsageError, match=message):
        et.load_config([str(tmp_path / 'mine.gin')])


@pytest.mark.parametrize('name', files.shipped_configs())
def test_every_shipped_config_survives_being_saved(name):
    et.load_config([name])
    saved = gin.config_str()
    assert not unwritable_bindings()
    gin.clear_config()
    gin.parse_config(saved)
    assert active_config().plain_values() == Config.parse(saved).plain_values() != {}


def test_a_binding_that_drops_an_environments_arguments_warns(recwarn):
    et.load_config((), ["make_env.kwargs = {'g': 2}", "make_env.kwargs = {'g': 3, 'size': 9}"])
    assert not recwarn
    with pytest.warns(UserWarning, match=r"make_env.kwargs replaces the whole dict, and so drops \{'g': 3\}"):
        et.load_config((), ["make_env.kwargs = {'size': 5}"])
