import pytest

from episodic_trainer.support.versions import VersionError, check_version


def test_a_version_from_1_to_the_newest_passes_and_any_other_is_named():
    for version in (1, 2):
        check_version('a.ckpt', version, newest=2)
    for version in (0, 3, 1.5, '1', None, [1]):
        with pytest.raises(VersionError) as error:
            check_version('a.ckpt', version, newest=2)
        assert f'a.ckpt has format version {version!r}, but' in str(error.value)
        assert 'up to version 2' in str(error.value)
