import pytest

from episodic_trainer.config.bindings import Config, Reference, changes

TEXT = """import my.module

rate = 0.001
a/b/my.module.f.size = {'x': [@s/my.module.g(), %rate], 'text': '@my.module.g'}
KerasNetwork.model_fn = @small/episodic_trainer.mlp
"""


def test_a_config_is_written_as_it_was_read():
    config = Config.parse(TEXT)
    assert Config.parse(str(config)) == config
    assert str(config).startswith('import my.module\n\nrate = 0.001\n')


def test_a_config_cannot_be_changed():
    values = {'mlp.dropout': 0.1}
    config = Config(values=values)
    values.clear()
    with pytest.raises(TypeError):
        config.values['mlp.dropout'] = 0.2
    assert (config | {'mlp.dropout': 0.3}).values == {'mlp.dropout': 0.3}
    assert config.values == {'mlp.dropout': 0.1}


def test_plain_values_name_no_module():
    assert Config.parse(TEXT).plain_values() == {
        'rate': 0.001,
        'a/b/f.size': {'x': ['@s/g()', '%rate'], 'text': '@my.module.g'},
        'KerasNetwork.model_fn': '@small/mlp',
    }


def test_details_come_only_with_their_default():
    default = 'Net.model', Reference('@mlp'), {'mlp.width': 8, 'mlp.depth': 2}
    own = Config(values={'Net.model': Reference('@s/my.convnet()')})
    assert own.with_default(*default) == own
    completed = Config(values={'mlp.width': 3}).with_default(*default)
    assert completed.values == {'Net.model': Reference('@mlp'), 'mlp.width': 3, 'mlp.depth': 2}
    assert [each.referent('Net.model') for each in (own, completed, Config())] == ['convnet', 'mlp', '']


@pytest.mark.parametrize(
    ('saved', 'current', 'expected'),
    [
        ({'a.b': "{'x': (1000,), 'y': @f}"}, {'a.b': "{'y': @f, 'x': [1e3]}"}, ''),
        ({'a.b': '1'}, {'a.b': 'True'}, 'a.b is True, not 1'),
        ({'a.b': '@f'}, {'a.b': '@f()'}, 'a.b is @f(), not @f'),
        ({'a.b': '1', 'a.free': '1'}, {}, 'a.b is absent, not 1'),
    ],
)
def test_a_change_is_more_than_a_spelling(saved, current, expected):
    assert changes(saved, current, {'a.free'}) == expected
