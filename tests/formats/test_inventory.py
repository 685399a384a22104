import pytest

from episodic_trainer.formats.inventory import inventory_lines
from episodic_trainer.formats.read import open_dataset
from episodic_trainer.formats.summary import summarize_dataset


def test_many_files_and_columns_take_a_few_lines(tmp_path):
    header = ',episode,note,value,action,reward,' + ','.join(f'obs_{i}' for i in range(1000))
    for index in range(12):
        (tmp_path / f'run_{index}.csv').write_text(f'{header}\n0,{index},fine,0.5,1,1{",2" * 1000}\n')
        (tmp_path / f'run_{index}.csv~').write_text('older')
        (tmp_path / f'losses_{index}.csv').write_text(f'epoch,loss,lr\n1,{index},3\n')
    (tmp_path / 'plot.png').write_bytes(b'\x89PNG\0')
    with pytest.warns(match=r'losses_11.csv \(12 in all\) are left out') as caught:
        summary = summarize_dataset(open_dataset(tmp_path))
    assert len(caught) == 1
    assert (len(summary['files']), len(summary['left_out_files'])) == (12, 25)
    assert inventory_lines(summary) == [
        'Files: run_0.csv, run_1.csv, ..., run_11.csv (12 in all)',
        '  left out: losses_0.csv, losses_1.csv, ..., losses_11.csv (12 in all) (no observations or actions)',
        '  left out: run_0.csv~, run_1.csv~, ..., run_11.csv~ (12 in all) (a backup or a temporary file)',
        '  left out: plot.png (not an episode file)',
        'Columns:',
        '  observation: obs_0, obs_1, obs_2, obs_3, obs_4, obs_5, ..., obs_999 (1,000 in all)',
        '  action: action',
        '  reward: reward',
        '  episode: episode',
        '  agent_info: value',
        '  left out: (unnamed) (a row number)',
        '  left out: note (not numbers)',
    ]
