import os

import pytest

from episodic_trainer.support.imports import without_greetings


def test_greetings_are_dropped_and_all_else_is_kept_even_after_an_error(capfd):
    kept = 'E0000 00:00:1.5 7 cuda_dnn.cc:1] Out of memory\nmy own line\n'
    with pytest.raises(KeyError), without_greetings():
        os.write(2, b'I0000 00:00:1.5 7 port.cc:153] oneDNN custom operations are on.\n' + kept.encode())
        print('mine too')
        raise KeyError
    assert capfd.readouterr() == ('mine too\n', kept)
