import pytest

import episodic_trainer as et
from episodic_trainer.config.bindings import Config
from episodic_trainer.runs.folder.run_folder import RunFolder

# As version 0.1 stored them in a checkpoint.
SAVED = {'KerasNetwork.optimizer': "'@Adam()'", 'mlp.hidden_sizes': '(8, 8)', 'Adam.clipnorm': '1.0'}
RESPELT = 'KerasNetwork.optimizer = @keras.optimizers.Adam()\nmlp.hidden_sizes = [8, 8]\nAdam.clipnorm = 1\n'


def test_a_resume_may_respell_values_and_change_what_is_declared_free(tmp_path):
    folder = RunFolder(tmp_path)
    config = Config.parse(RESPELT + 'Run.n_epochs = 9\nEarlyStopping.patience = 2')
    folder.check_config(config, SAVED)
    with pytest.raises(et.UsageError, match=r'another config: mlp.hidden_sizes is \(8,\), not \(8, 8\)\.'):
        folder.check_config(config | {'mlp.hidden_sizes': (8,)}, SAVED)
    with pytest.raises(et.UsageError, match='Run.evaluate_every is 2, not absent'):
        folder.check_config(config | {'Run.evaluate_every': 2}, SAVED)
