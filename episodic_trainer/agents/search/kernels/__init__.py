"""The tree search itself, compiled. Importing any of these modules imports Numba.

Many trees grow side by side in one `Forest`. Each round, `descend` finds the steps that their simulations
need, `attach` adds the outcomes as nodes, and `expand` gives the new nodes their estimates and backs those
up. No tree reads another, and each has its own random numbers, so its result is the same in any company.
"""
