"""Writes the files beside it. It needs pandas and XlsxWriter, which the tests do without."""

import pathlib

import pandas as pd

folder = pathlib.Path(__file__).parent
frame = pd.DataFrame(
    {
        'episode': [0] * 7 + [1] * 5,
        'timestamp': pd.date_range('2026-01-30 23:59:55', periods=12, freq='s'),
        'obs_0': [step + 0.125 for step in range(12)],
        'obs_1': range(0, -12, -1),
        'action': ['up', 'left', 'none'] * 4,
        'reward': [step / 2 for step in range(12)],
        'done': [step == 6 for step in range(12)],
    }
)
for suffix in ('csv.bz2', 'csv.xz', 'csv.zip'):
    frame.to_csv(folder / f'steps.{suffix}')
for orient in ('columns', 'index', 'records', 'split', 'table'):
    frame.to_json(folder / f'{orient}.json', orient=orient, indent=int(orient == 'records'))
frame.to_feather(folder / 'steps.feather')
frame.to_excel(folder / 'steps.xlsx', engine='xlsxwriter')
frame.set_index(['episode', 'timestamp']).to_excel(folder / 'merged.xlsx', engine='openpyxl', startrow=2)
frame.assign(reward='=1+1').to_excel(folder / 'uncalculated.xlsx', engine='xlsxwriter')
